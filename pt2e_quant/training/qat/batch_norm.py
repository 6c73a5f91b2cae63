"""BatchNorm in the graph that trains.

A layer with a folded BatchNorm always rounds its folded weight. To normalize with a batch's own statistics, it
divides the fold's factor out again and runs the BatchNorm after all. That costs one more pass over the weight,
and none over the activations. Otherwise it is the very layer that conversion gives.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from pt2e_quant.base import ranks
from pt2e_quant.flow.normalize import folding
from pt2e_quant.graph.builder import replace
from pt2e_quant.graph.nodes import arguments
from pt2e_quant.training.qat.folding import Fold
from pt2e_quant.training.qat.formulas import Formulas
from pt2e_quant.training.qat.modes import Running, choose
from pt2e_quant.training.qat.snapshot import snapshot


def restore_factor(fold: Fold, formulas: Formulas, before: Node, batch_statistics: Node) -> None:
    factor = formulas.restore(fold.factor, before)
    with before.graph.inserting_before(before):
        formulas.restored[fold.factor] = before.graph.call_function(removable, (factor, batch_statistics))


def simulate_fold(layer: Node, fold: Fold, formulas: Formulas, batch_statistics: Node) -> None:
    graph, groups = layer.graph, folding.transposed_groups(layer)
    factor, own_bias, gain, shift = (
        formulas.restore(each, layer) for each in (fold.factor, fold.own_bias, fold.gain, fold.shift)
    )
    with graph.inserting_before(layer):
        layer.update_arg(1, graph.call_function(unfolded, (layer.args[1], factor, groups, batch_statistics)))
        layer.update_arg(2, graph.call_function(choose, (batch_statistics, own_bias, layer.args[2])))
    with graph.inserting_before(layer.next):
        statistics = _statistics(layer, fold.running)
        result = graph.call_function(after_fold, (layer, gain, shift, fold.eps, batch_statistics, *statistics))
    layer.replace_all_uses_with(result, lambda user: user is not result)


def make_trainable(norm: Node, running: Running, batch_statistics: Node) -> None:
    """Replace a BatchNorm that no layer has taken in."""
    given = [arguments(norm)[name] for name in ("input", "weight", "bias", "eps")]
    with norm.graph.inserting_before(norm):
        replace(norm, norm.graph.call_function(batch_norm, (*given, batch_statistics, *_statistics(norm, running))))


def _statistics(node: Node, running: Running) -> list[Any]:
    return [*(name and node.graph.create_node("get_attr", name) for name in running[:3]), running.momentum]


def removable(factor: Tensor, batch_statistics: bool) -> Tensor:
    """A factor that is divided out again needs no gradient, and any will do in the place of zero."""
    return snapshot(factor.detach().where(factor != 0, 1)) if batch_statistics else factor


def unfolded(weight: Tensor, factor: Tensor, transposed_groups: int, batch_statistics: bool) -> Tensor:
    """Work in place: a folded weight is made anew on each call, for this layer alone."""
    return weight.mul_(folding.for_each_weight(1 / factor, weight, transposed_groups)) if batch_statistics else weight


def after_fold(
    x: Tensor, gain: Tensor | None, shift: Tensor | None, eps: float, batch_statistics: bool, *statistics: Any
) -> Tensor:
    return batch_norm(x, gain, shift, eps, True, *statistics) if batch_statistics else x


def batch_norm(
    x: Tensor,
    gain: Tensor | None,
    shift: Tensor | None,
    eps: float,
    batch_statistics: bool,
    mean: Tensor,
    variance: Tensor,
    count: Tensor | None,
    momentum: float | None,
) -> Tensor:
    """Weight scales depend on the running statistics, so those agree on all ranks and skip a NaN batch."""
    gain, shift = (None if each is None else each.to(mean.dtype) for each in (gain, shift))
    if not batch_statistics:
        return F.batch_norm(x, mean, variance, gain, shift, False, 0.0, eps)
    own_mean, own_variance = torch.zeros_like(mean), torch.zeros_like(variance)
    result = F.batch_norm(x, own_mean, own_variance, gain, shift, True, 1.0, eps)
    with torch.no_grad():
        latest = ranks.mean(torch.stack([own_mean, own_variance]))
        finite = latest.isfinite().all()
        if count is not None:
            count.add_(finite)
        share: Any = 1 / count if momentum is None and count is not None else momentum
        for running, values in zip((mean, variance), latest, strict=True):
            running.copy_(torch.where(finite, running + share * (values - running), running))
    return result
