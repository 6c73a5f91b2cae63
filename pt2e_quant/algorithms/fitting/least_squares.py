"""A layer's output error as a quadratic in its weights, which the methods that choose a rounding minimize."""

from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pt2e_quant.algorithms.fitting.layer import Layer, RoutedRows, Rows, match_means, row_weights_of
from pt2e_quant.algorithms.statistics.gram import lower_gram, mirrored

_SHRINKAGE = 0.25  # of the correlations between inputs, when there are as many inputs as rows
_SHRINKAGE_OF_RUNS = 0.2  # on top of that, where a search of each run's scale would also fit chance
_NEIGHBOURS = 33  # directions that pool their evidence on whether a correction is real


class Quadratic(NamedTuple):
    """With weights w as [groups, outputs, inputs], the error is the squared norm of (w - ideal) @ root."""

    root: Tensor  # lower triangular, for the inputs in `order`
    order: Tensor  # from the weakest input to the strongest
    ideal: Tensor  # in the layer's own order: the float weights that best make up for the errors before the layer
    mean_input: Tensor | None  # [groups, inputs, 1], if the bias takes the mean error
    ideal_bias: Tensor | None
    corrects: bool  # for the errors before the layer

    def finish(self, layer: Layer, rounded: Tensor) -> None:
        """Give a layer its rounded weights, and the bias that suits them."""
        layer.weight = layer.as_weight(rounded)
        if self.mean_input is not None and self.ideal_bias is not None:
            layer.bias = self.ideal_bias - ((rounded - self.ideal) @ self.mean_input).flatten()
            if self.corrects:
                match_means(layer, only_if_clamped=True)


def quadratic_of(
    layer: Layer, damping: float, *, ordered: bool = True, correct: bool = True, runs: int = 0
) -> Quadratic | None:
    """Return None for a layer that has no data. The order keeps the inputs of each run of that length together."""
    sums = layer.total(partial(_moments, with_errors=correct), weighted=True)
    if not sums or not sums["rows"].any() or not all(each.isfinite().all() for each in sums.values()):
        return None
    # Index 0 is a constant input, whose weight is the bias.
    has_bias = layer.float_bias is not None and layer.takes_bias
    rows = sums["rows"].where(sums["rows"] > 0, 1)[:, None, None]  # an expert may have none, and then only the ridge
    hessian = mirrored(sums.pop("hessian").div_(rows))
    mean = (hessian[:, 1:, :1] / hessian[:, :1, :1]).nan_to_num_(0)
    variance = (hessian.diagonal(dim1=1, dim2=2)[:, 1:] - has_bias * (mean * hessian[:, 1:, :1])[..., 0]).clamp(min=0)
    count = variance.shape[1]
    order = _by_strength(variance.sum(0), runs or 1) if ordered else torch.arange(count - 1, -1, -1, device=mean.device)
    kept = F.pad(order + 1, (int(has_bias), 0))
    # The ridge makes a singular Hessian regular, and keeps the weights of dead inputs where they are.
    scarcity = count * sums["squared weights"][:, None] / rows[:, 0] ** 2
    typical = variance.mean(1, keepdim=True) + 1e-6 * hessian.diagonal(dim1=1, dim2=2)[:, 1:].mean()
    ridge = (
        damping * typical.where(typical > 0, 1) + (_SHRINKAGE * scarcity + _SHRINKAGE_OF_RUNS * bool(runs)) * variance
    )
    root = cholesky(hessian[:, kept[:, None], kept], F.pad(ridge[:, order], (int(has_bias), 0)))

    ideal = layer.as_matrices(layer.float_weight)
    shift = ideal.new_zeros(len(ideal), 1, ideal.shape[1])
    if correct:
        shift = _correction(root, *(sums[name][:, kept] / rows for name in ("errors", "chance")))
        ideal = ideal + shift[:, int(has_bias) :][:, order.argsort()].mT
    if layer.float_bias is None or not has_bias:
        return Quadratic(root, order, ideal, None, None, correct)
    return Quadratic(root[:, 1:, 1:], order, ideal, mean, layer.float_bias + shift[:, 0].flatten(), correct)


def _by_strength(strengths: Tensor, length: int) -> Tensor:
    """Sort runs of inputs by their sums, and the inputs within each run."""
    of_runs = F.pad(strengths, (0, -len(strengths) % length)).view(-1, length).sum(1)
    places, order = of_runs.argsort(stable=True).argsort(), strengths.argsort(stable=True)
    return order[places[order // length].argsort(stable=True)]


def _moments(rows: Rows, *, with_errors: bool) -> dict[str, Tensor]:
    weights = rows.shares if isinstance(rows, RoutedRows) else rows.weights[None]
    factors = row_weights_of(rows) * weights.sqrt()[..., None]
    inputs = F.pad(rows.inputs, (1, 0), value=1).mul_(factors)
    moments = {"rows": weights.sum(1), "squared weights": weights.square().sum(1), "hessian": lower_gram(inputs)}
    if not with_errors:
        return moments
    errors = inputs.mT @ (rows.errors * factors)
    return moments | {"errors": errors, "chance": errors * (1 - 2 * rows.half)}


def cholesky(hessian: Tensor, ridge: Tensor) -> Tensor:
    """Sums in float32 may leave a Hessian slightly indefinite, which more of the ridge cures."""
    while True:
        hessian.diagonal(dim1=1, dim2=2).add_(ridge)
        root, failed = torch.linalg.cholesky_ex(hessian)
        if not failed.any():
            return root
        ridge = ridge * 10


def _correction(root: Tensor, errors: Tensor, chance: Tensor) -> Tensor:
    """Regress the errors on the inputs, and keep of each direction as much as both halves of the batches agree on."""
    found, noise = (torch.linalg.solve_triangular(root, each, upper=False) for each in (errors, chance))
    found_energy, noise_energy = (
        F.avg_pool1d(each.square().sum(2)[:, None], _NEIGHBOURS, 1, _NEIGHBOURS // 2).mT for each in (found, noise)
    )
    real = (1 - noise_energy / found_energy).nan_to_num(0).clamp(min=0)
    return torch.linalg.solve_triangular(root.mT, found * real, upper=True)
