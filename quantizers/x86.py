"""The quantizer for our x86 kernels.

It annotates inputs only. A kernel writes bytes where all its consumers want them, and floats otherwise, so that
no tensor is rounded without a gain.
"""

from dataclasses import replace
from itertools import permutations

import torch
from torch.fx import GraphModule, Node

from pt2e_quant import patterns
from pt2e_quant.algorithms.transforms.streams import gains_of
from pt2e_quant.flow.quantizer import Quantizer
from pt2e_quant.graph import ops
from pt2e_quant.graph.nodes import arguments, attribute, is_float, is_written, op_of, operand, same_shape, value
from pt2e_quant.layers.kinds.convolution import AnyConvolution
from pt2e_quant.layers.kinds.linear import Linear
from pt2e_quant.patterns import Match, Pattern, Step
from pt2e_quant.patterns.match import annotate_node, is_free
from pt2e_quant.patterns.steps import look_through
from pt2e_quant.quantizers import flow
from pt2e_quant.quantizers.attention import respell_attention
from pt2e_quant.quantizers.convolutions import has_uneven_input, is_patch_embedding
from pt2e_quant.quantizers.fusions import ACTIVATION, EPILOGUE, LAYER, RECURRENT, RESIDUAL
from pt2e_quant.quantizers.weights import annotate_stacks, annotate_tables, in_runnable_groups
from pt2e_quant.specs import QuantizationSpec
from pt2e_quant.specs.presets import GROUPED_INPUTS, TOKEN_INPUTS, QuantizationConfig, for_convolutions

aten = torch.ops.aten


def _is_batched(pool: Node) -> bool:
    given = arguments(pool)
    dimensions = int(pool.target.__name__.partition("pool")[2][0])  # type: ignore[union-attr]
    fixed = not any(isinstance(size, Node) for size in (*given.get("kernel_size", ()), *given.get("output_size", ())))
    return value(pool).dim() == dimensions + 2 and fixed and not given.get("divisor_override")


def _multiplies_matrices(product: Node) -> bool:
    return all(is_float(factor) and value(factor).dim() >= 2 for factor in product.all_input_nodes)


def _pads_with_own_values(pad: Node) -> bool:
    return not arguments(pad)["value"] and arguments(pad).get("mode", "constant") != "circular"


def gated(product: Node) -> tuple[Node, ...]:
    """Return a product's images, and its factors: one for each of an image's channels, or one for each pixel.

    Any other product gives nothing.
    """
    if not all(map(is_float, product.args)):
        return ()
    for x, spread in permutations((operand(product), operand(product, 1))):
        factors = look_through(spread, Step({aten.expand, aten.expand_as}))[-1]
        same_kind = value(x).dtype == value(factors).dtype and value(x).dim() == value(factors).dim() > 3
        if same_kind and same_shape(x, product) and same_shape(x, factors, slice(1)):
            ones = [isinstance(size, int) and size == 1 for size in value(factors).shape]
            by_channel = all(ones[2:]) and same_shape(x, factors, slice(2))
            if by_channel or (ones[1] and same_shape(x, factors, slice(2, None))):
                return x, factors
    return ()


def _resizes_by_constants(resize: Node) -> bool:
    return is_float(resize) and not any(isinstance(by, Node) for by in arguments(resize).get("scale_factors") or ())


def _normalizes_each_image(norm: Node) -> bool:
    given = arguments(norm)
    return value(norm).dim() > 2 and given.get("use_input_stats", True) and given.get("running_mean") is None


# These patterns say what the kernels fuse. The lowering uses them too.
MATMUL = Pattern(Step(ops.MATMUL, _multiplies_matrices), EPILOGUE)
ATTENTION = patterns.op(ops.ATTENTION)
SUM = Pattern(RESIDUAL, (ACTIVATION, patterns.CLAMP))
LONE_ACTIVATION = Pattern(ACTIVATION | patterns.CLAMP)
AVERAGE_POOL = Pattern(Step(ops.AVERAGE_POOL | ops.ADAPTIVE_AVERAGE_POOL, _is_batched))
MAX_POOL = Pattern(Step(ops.MAX_POOL, _is_batched))
CAT = patterns.cat()
GATE = Pattern(Step({aten.mul.Tensor}, lambda product: bool(gated(product))), EPILOGUE)
NEAREST = Pattern(Step({aten.upsample_nearest2d, aten._upsample_nearest_exact2d}, _resizes_by_constants))
BILINEAR = Pattern(Step({aten.upsample_bilinear2d}, _resizes_by_constants), EPILOGUE)
GROUP_NORM = Pattern(Step({aten.group_norm, aten.instance_norm}, _normalizes_each_image), EPILOGUE)
PAD = Step({aten.pad, aten.constant_pad_nd}, _pads_with_own_values)
MOVEMENT = Pattern(Step(ops.MOVEMENT | {aten.pixel_shuffle, aten.pixel_unshuffle}) | PAD)

_HUGE_GAIN = 8  # times the median
_SHORTEST_SUM = 8  # shorter products are mostly geometry, where rounding costs much and gains nothing
_WIDE_IMAGES = QuantizationSpec("int16", (1, ...), symmetric=True, dynamic=True, quant_min=-32767)
_REQUANTIZING = (SUM, LONE_ACTIVATION, AVERAGE_POOL, GATE, BILINEAR)
_MOVING = (MAX_POOL, CAT, MOVEMENT, NEAREST)


class X86Quantizer(Quantizer):
    """Quantizes every layer with constant weights, and keeps activations in bytes from one to the next."""

    def supports(self, config: QuantizationConfig) -> bool:
        inputs, weights = config.input_activation, config.weight
        if weights is None or weights.dynamic or weights.format.bits > 8 or len(weights.block or ()) > 2:
            return False
        if inputs is None or (inputs == GROUPED_INPUTS and weights.format.name == "lut4"):
            return True
        if inputs.dynamic:
            is_affine_int8 = str(inputs.format) == "int8" and not inputs.symmetric
            return inputs.block == (1, -1) and (is_affine_int8 or not inputs.format.is_integer)
        return inputs.format.is_integer and inputs.format.bits <= 16 and inputs.block is None

    def annotate(self, model: GraphModule) -> None:
        respell_attention(model, self.selection.config_for)
        annotate_stacks(self, model)
        tables = annotate_tables(self, model)
        kernels = []
        for match in (*LAYER.find(model), *RECURRENT.find(model)):
            if config := self.config_for(match):
                # A layer that is tied to a table takes the table's format, so that it is stored once.
                self._annotate_layer(Match(match.nodes[:1]), config, tables.get(match.weight, config.weight))
                kernels += [match.node] * (LAYER.first.matches(match.node) and not is_free(match.node))
        for match in (*MATMUL.find(model), *ATTENTION.find(model)):
            if (config := self.config_for(match)) and self._annotate_product(match, config.input_activation):
                kernels.append(match.node)
        self._annotate_between_layers(model, kernels)

    def _annotate_layer(self, match: Match, config: QuantizationConfig, weights: QuantizationSpec | None) -> None:
        inputs = config.input_activation
        assert weights is not None
        weights = for_convolutions(weights) if AnyConvolution.of(match.node) else weights
        if inputs == GROUPED_INPUTS and weights != config.weight:  # only lut4's kernel takes those
            inputs = None if Linear.of(match.node) and _has_huge_gains(match.input) else TOKEN_INPUTS
        if AnyConvolution.of(match.node):
            if inputs and inputs.dynamic:
                per_image = inputs.format.is_integer and not is_patch_embedding(match)
                inputs = _WIDE_IMAGES if has_uneven_input(match) else replace(inputs, block=(1, ...))
                inputs = inputs if per_image else None
            if inputs is None and match.arguments["groups"] > 1:
                return self.decline(match, "a grouped convolution needs int8 activations")
        return match.annotate(input=inputs, weight=in_runnable_groups(weights, match), bias=config.bias)

    def _annotate_product(self, match: Match, spec: QuantizationSpec | None) -> bool:
        factors = [operand(match.node, index) for index in range(2 if op_of(match.node) in ops.MATMUL else 3)]
        depth = value(factors[0]).shape[-1]
        if spec is None or not flow.is_static_byte(spec):
            self.decline(match, "a product of two activations needs a static 8-bit config")
        elif isinstance(depth, int) and depth < _SHORTEST_SUM:
            self.decline(match, f"it sums fewer than {_SHORTEST_SUM} products")
        elif any(map(flow.reads_state, factors)):
            self.decline(match, "it reads a cache, all of which would be quantized on every call")
        else:
            # A softmax's few large values are the ones that matter, so they are never clipped.
            unclipped = replace(spec, observer=None)
            annotate_node(match.node, {x: unclipped if flow.holds_probabilities(x) else spec for x in factors})
        return not is_free(match.node)

    def _annotate_between_layers(self, model: GraphModule, kernels: list[Node]) -> None:
        """Quantize the ops that have a kernel's output on one side and only quantized consumers on the other."""
        wanted = flow.wanted_quantized(model, self._takes_bytes)
        available: set[Node] = set()  # what a kernel can write as bytes
        fused: set[Node] = set()
        starts = set(kernels)

        def fuse(match: Match | None) -> None:
            assert match is not None
            chain = [
                node for index, node in enumerate(match.nodes) if not fused.intersection(match.nodes[1 : index + 1])
            ]
            fused.update(chain[1:])
            available.add(chain[-1])

        for node in model.graph.nodes:
            if node in starts:
                fuse(LAYER.match(node) or MATMUL.match(node) or ATTENTION.match(node))
            elif (match := _first_match((BILINEAR, GROUP_NORM), node)) and _is_view_of(match.input, available):
                fuse(match)
            if node not in wanted or not self._passes_bytes(node) or (config := self.config_for(node)) is None:
                continue
            ready = [source for source in node.all_input_nodes if source in available and source in wanted]
            if not ready:
                continue
            if node not in fused and (match := _first_match(_MOVING, node)):
                flow.annotate_shared(match, config.input_activation)
                available.add(node)
                continue
            if node not in fused:
                fuse(_first_match(_REQUANTIZING, node))
            annotate_node(node, dict.fromkeys(ready, config.input_activation))

    def _takes_bytes(self, node: Node, source: Node) -> bool:
        if GATE.first.matches(node) and source is not gated(node)[0]:
            return False
        # An image that is about to grow costs little as floats, unless its other readers have bytes.
        return self._passes_bytes(node) and not (BILINEAR.first.matches(node) and len(source.users) == 1)

    def _passes_bytes(self, node: Node) -> bool:
        if _first_match((*_REQUANTIZING, *_MOVING), node) is None or is_written(node) or _splits_features(node):
            return False
        config = self.config_for(node)
        return config is not None and flow.is_static_byte(config.input_activation)


def _first_match(candidates: tuple[Pattern, ...], node: Node) -> Match | None:
    return next((match for pattern in candidates if (match := pattern.match(node))), None) if is_free(node) else None


def _is_view_of(x: Node, sources: set[Node]) -> bool:
    return not sources.isdisjoint(look_through(x, MOVEMENT.first))


def _has_huge_gains(x: Node) -> bool:
    """Say whether a norm has blown a few channels up, which would leave a token's others few steps of its scale."""
    while op_of(x) in ops.MOVEMENT | ops.CASTS | ops.COPIES | {aten.index, aten.index_select}:
        x = operand(x)
    sizes = [attribute(gain).abs().float() for gain in gains_of(x)[:1] if gain.op == "get_attr"]
    return any(each.max() > _HUGE_GAIN * each.median() for each in sizes)


def _splits_features(node: Node) -> bool:
    """The parts of a fused projection, such as queries, keys and values, deserve scales of their own."""
    if op_of(node) not in ops.SLICES:
        return False
    return op_of(node) is aten.select or arguments(node)["dim"] % value(node).dim() == value(node).dim() - 1
