"""A layer, as a recovery method sees it."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from pt2e_quant.algorithms.fitting.epilogues import epilogue_of
from pt2e_quant.algorithms.statistics.influence import Influence
from pt2e_quant.algorithms.statistics.totals import Totals
from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.flow.prepare import observer_nodes
from pt2e_quant.flow.simulation import observer_at, qparams_for, unobserved
from pt2e_quant.graph.builder import Builder
from pt2e_quant.graph.modules import set_tensor
from pt2e_quant.graph.nodes import arguments, attribute, layer_name, module_of, note, operand, value
from pt2e_quant.graph.state import KEEPS_STRUCTURE
from pt2e_quant.layers.kind import Affine, Gemm
from pt2e_quant.numerics import affine, blocks
from pt2e_quant.numerics.affine import QParams
from pt2e_quant.observers import Observer
from pt2e_quant.observers.given import GivenObserver

_LARGEST_ROW = 4  # times the median
_REACHED = ("reached",)  # among the totals, whose other names are strings
_MOST_NAMED = 8


class FittedObserver(GivenObserver):
    """Holds the parameters that a recovery method chose."""


class Rows(NamedTuple):
    """Some of a layer's data, in float32. `inputs` and `errors` are [groups, rows, ...]."""

    inputs: Tensor  # as the quantized model has them, with a convolution's patches as rows
    errors: Tensor  # what the layer's float weights, given those inputs, lack of the float model's output
    weights: Tensor  # [rows], for their squared errors
    half: int  # 0 or 1: the batches fall in two halves, to tell a finding from chance


class RoutedRows(Rows):
    """Those of a stack of experts, each of which has rows of its own, and then zeros."""

    shares: Tensor  # [groups, rows], in place of `weights`


class Sample(NamedTuple):
    rows: Rows
    residuals: Tensor  # what the quantized model adds to those rows' outputs


def row_weights(rows: Tensor) -> Tensor:
    """Return a factor for each row, on the last axis but one, that shrinks the huge ones and leaves the rest.

    Language models have a few tokens that are thousands of times larger than the rest. They would drown them out.
    """
    norms = torch.linalg.vector_norm(rows, dim=[*range(rows.dim() - 2), -1])
    return (_LARGEST_ROW * norms[norms > 0].median() / norms).nan_to_num(1).clamp(max=1)[:, None]


def row_weights_of(rows: Rows) -> Tensor:
    if not isinstance(rows, RoutedRows):
        return row_weights(rows.inputs)
    return row_weights(rows.inputs.flatten(0, 1)).view(*rows.shares.shape, 1)


class Layer:
    """A quantized weight, with its layer.

    A method assigns to `weight`, `qparams` and `bias`. Conversion rounds `weight` to the nearest codes of `qparams`.
    The weight of an embedding or a recurrent layer has no bias and no data.
    """

    def __init__(
        self, weight: Node, rows: Callable[["Layer", bool], Iterator[Sample]] | None, influence: Influence | None = None
    ) -> None:
        self._weight, self._node, self._rows, self._influence = weight, min(weight.users), rows, influence
        self._gemm = Gemm.of(self._node) or Gemm(self._node)  # any other weight is one matrix
        self._observer: Observer = attribute(weight)
        self.name = layer_name(self._node)
        self.encoding = self._observer.encoding
        self.float_weight: Tensor = attribute(operand(weight)).detach().float()
        self.block = blocks.resolve(self.encoding.block, self.float_weight.dim(), weight=True)
        self._bounds = epilogue_of(self._node).bounds if len(weight.users) == 1 else None
        self.float_bias = self._read_bias()
        self.weight, self.bias = self.float_weight, self.float_bias
        self._unreached = torch.zeros(0)  # the numbers of the experts that had no data when a method asked

    @cached_property
    def qparams(self) -> QParams:
        """A scale and a zero point for each block. They start as the observer chooses them."""
        return qparams_for(self._observer, self.weight)

    @property
    def has_float_inputs(self) -> bool:
        return observer_at(self._node.args[0]) is None

    @property
    def takes_bias(self) -> bool:
        """Whether `bias` may be set. One is added to a layer that has none."""
        if not Affine.of(self._node) or len(self._weight.users) > 1:
            return False
        if (bias := self._bias_node()) is not None:
            is_own = len(bias.users) == 1 == len(operand(self._node, 2).users)
            return is_own and self.float_bias is not None and value(bias).shape == self.float_bias.shape
        if KEEPS_STRUCTURE in module_of(self._node).meta:
            return False
        # A backend that quantizes biases could not run a new one, which would be float.
        layers = (user for node in observer_nodes(module_of(self._weight)) for user in node.users if Affine.of(user))
        return not any(observer_at(arguments(layer)["bias"]) for layer in layers)

    def rounded(self, qparams: QParams | None = None) -> Tensor:
        """Return the values that `weight` will have in the converted model, or would have with other parameters."""
        encoding = qparams or self.qparams, self.encoding.format, self.block
        return affine.dequantize(affine.quantize(self.weight, *encoding), *encoding)

    def as_matrices(self, weight: Tensor) -> Tensor:
        """Rearrange a tensor that is shaped like the weight as [groups, outputs, inputs], to match `Rows`."""
        return self._gemm.as_matrices(weight)

    def as_weight(self, rearranged: Tensor) -> Tensor:
        return self._gemm.as_weight(rearranged, self.float_weight.shape)

    def total(
        self, statistics: Callable[[Rows], Mapping[str, Tensor | float]], *, weighted: bool = False
    ) -> dict[str, Tensor]:
        """Sum new tensors or numbers over the layer's data. The result is empty if no batch reached the layer.

        If `weighted`, rows are sampled and weighted by their influence on the model's outputs.
        """
        return self._total(lambda sample: statistics(sample.rows), weighted=weighted)

    def _total(
        self, statistics: Callable[[Sample], Mapping[str, Tensor | float]], *, weighted: bool = False
    ) -> dict[str, Tensor]:
        totals = Totals()
        for sample in self._rows(self, weighted) if self._rows else ():
            for name, part in statistics(sample).items():
                totals.add(name, part)
            if isinstance(sample.rows, RoutedRows):
                totals.add(_REACHED, sample.rows.shares.sum(1))
        result = totals.result()
        if self._gemm.routes:
            self._unreached = result.pop(_REACHED, torch.zeros(self._gemm.groups)).eq(0).nonzero().flatten()
        return {str(name): total for name, total in result.items()}

    def _bias_node(self) -> Node | None:
        bias = self._gemm.bias
        return None if bias is None else unobserved(bias)

    def _read_bias(self) -> Tensor | None:
        bias = self._bias_node()
        if bias is None or bias.op != "get_attr":
            return None
        stored: Tensor = attribute(bias).detach().float()
        return stored.expand(math.prod(self.as_matrices(self.float_weight).shape[:2]))


def output_hessians(layer: Layer) -> list[Tensor]:
    """Return how the model's outputs weigh the errors of a layer's, for each band of those, if that was measured."""
    return layer._influence.of_outputs(layer._node) if layer._influence and len(layer._weight.users) == 1 else []


def zero_points_of(layer: Layer) -> Tensor:
    """Spare the observer's search for scales, where the zero points are known to be zero."""
    format, _, symmetric, _ = layer.encoding
    if "qparams" in vars(layer) or format.min >= 0 or (format.is_integer and not symmetric):
        return layer.qparams.zero_point
    return layer.weight.new_zeros(blocks.grid(layer.weight.shape, layer.block), dtype=torch.int32)


def match_means(layer: Layer, *, only_if_clamped: bool = False) -> None:
    """Shift the bias so that each output has the float model's mean, after the ReLU that follows it, if any.

    Noise raises a ReLU's mean. Matching the means before it would let that add up from layer to layer.
    """
    if not layer.takes_bias or (only_if_clamped and layer._bounds is None):
        return
    low, high = layer._bounds or (-math.inf, math.inf)
    exact, rounded = (layer.as_matrices(weight).mT for weight in (layer.float_weight, layer.rounded()))
    zeros = exact.new_zeros(len(exact), 1, exact.shape[2])
    exact_bias, bias = (zeros if each is None else each.reshape_as(zeros) for each in (layer.float_bias, layer.bias))

    def sums(sample: Sample) -> dict[str, Tensor]:
        inputs, errors, weights, _ = sample.rows
        wanted = torch.baddbmm(sample.residuals + errors + exact_bias, inputs, exact)
        actual = torch.baddbmm(sample.residuals + bias, inputs, rounded)
        passing = sum(((low < each) & (each < high)).float() for each in (wanted, actual)) / 2
        return {"error": weights @ (wanted.clamp(low, high) - actual.clamp(low, high)), "slope": weights @ passing}

    if totals := layer._total(sums):  # one step of Newton's method
        layer.bias = bias.flatten() + (totals["error"] / totals["slope"]).nan_to_num(0, 0, 0).flatten()


def changes(layer: Layer) -> dict[str, Tensor]:
    """Return what the methods did to a layer."""
    found = {}

    def take(name: str, tensor: Tensor, shape: Sequence[int]) -> None:
        if tensor.shape != shape or not tensor.isfinite().all():
            raise QuantizationError(
                f"A recovery method gave '{layer.name}' a {name} of shape {list(tensor.shape)}. "
                f"It must have the shape {list(shape)}, and be finite."
            )
        found[name] = tensor

    if layer.weight is not layer.float_weight:
        take("weight", layer.weight, layer.float_weight.shape)
    for name, values in zip(QParams._fields, layer.qparams, strict=True):
        take(name, values, blocks.grid(layer.weight.shape, layer.block))
    if layer.bias is not layer.float_bias and layer.bias is not None:
        if not layer.takes_bias:
            raise QuantizationError(f"A recovery method set the bias of '{layer.name}'. Check `takes_bias` first.")
        take("bias", layer.bias, (math.prod(layer.as_matrices(layer.weight).shape[:2]),))
    return found | ({"unreached": layer._unreached} if len(layer._unreached) else {})


def apply_changes(weight: Node, changed: Mapping[str, Tensor]) -> None:
    module, node, source = module_of(weight), min(weight.users), operand(weight)
    like = attribute(source)
    qparams = (changed[name].to(like.device) for name in ("scale", "zero_point"))
    module.add_submodule(str(weight.target), FittedObserver(attribute(weight).encoding, *qparams))
    if "weight" in changed:
        set_tensor(module, str(source.target), changed["weight"].to(like).contiguous())
    if "unreached" in changed:
        numbers = changed["unreached"].tolist()
        named = ", ".join(map(str, numbers[:_MOST_NAMED])) + ", ..." * (len(numbers) > _MOST_NAMED)
        remark = f"rounded plainly where calibration never reached: {len(numbers)} of its experts ({named})"
        for user in weight.users:
            note(user, remark=remark)
    if "bias" not in changed:
        return
    bias, old = changed["bias"].to(like).contiguous(), arguments(node)["bias"]
    if old is None:
        node.args = (*node.args[:2], Builder(node).constant(bias, f"{layer_name(node)}_bias"), *node.args[3:])
    else:
        set_tensor(module, str(unobserved(old).target), bias)
