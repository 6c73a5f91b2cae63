"""The quantizer for our CUDA kernels.

It annotates only the inputs and weights of layers. A kernel writes int8 where the next layer is its sole consumer,
and the ops between layers stay in float, for Inductor to fuse.
"""

from dataclasses import replace

from torch.fx import GraphModule

from pt2e_quant import patterns
from pt2e_quant.flow.quantizer import Quantizer
from pt2e_quant.kernels.cuda.packing import FP8_BLOCK
from pt2e_quant.layers.kind import Kind
from pt2e_quant.layers.kinds.convolution import AnyConvolution
from pt2e_quant.layers.kinds.matmul import MatMul
from pt2e_quant.patterns import Match
from pt2e_quant.quantizers.convolutions import has_uneven_input
from pt2e_quant.quantizers.fusions import LAYER, RECURRENT
from pt2e_quant.quantizers.weights import annotate_stacks, annotate_tables, in_runnable_groups
from pt2e_quant.specs import QuantizationSpec
from pt2e_quant.specs.presets import QuantizationConfig, for_convolutions


class CUDAQuantizer(Quantizer):
    """Quantizes linear layers, convolutions and embeddings: to int8 or fp8 on both sides, or the weights alone."""

    def supports(self, config: QuantizationConfig) -> bool:
        inputs, weights = config.input_activation, config.weight
        if weights is None or weights.dynamic or weights.format.bits > 8 or len(weights.block or ()) > 2:
            return False
        return not weights.format.table and (inputs is None or _multiply_as_bytes(inputs, weights))

    def annotate(self, model: GraphModule) -> None:
        annotate_stacks(self, model)
        tables = annotate_tables(self, model)
        for match in LAYER.find(model):
            if config := self.config_for(match):
                # A layer that is tied to a table takes the table's format, so that it is stored once.
                self._annotate_layer(Match(match.nodes[:1]), config, tables.get(match.weight, config.weight))
        for match in (*RECURRENT.find(model), *patterns.op(MatMul.ops).find(model)):
            if self.config_for(match):
                self.decline(match, f"there is no CUDA kernel for {Kind.at(match.node).description}")

    def _annotate_layer(self, match: Match, config: QuantizationConfig, weights: QuantizationSpec | None) -> None:
        assert weights is not None
        inputs = config.input_activation
        if inputs and not _multiply_as_bytes(inputs, weights):
            inputs = None
        if AnyConvolution.of(match.node):
            weights = for_convolutions(weights)
            if inputs and not inputs.format.is_integer:
                inputs = None
            elif inputs and inputs.dynamic:
                stays_wide = has_uneven_input(match) and match.arguments["groups"] == 1  # the others take only bytes
                inputs = None if stays_wide else replace(inputs, block=(1, ...))  # per image
            if inputs is None and match.arguments["groups"] > 1:
                return self.decline(match, "a grouped convolution needs int8 activations")
        return match.annotate(input=inputs, weight=in_runnable_groups(weights, match), bias=config.bias)


def _multiply_as_bytes(inputs: QuantizationSpec, weights: QuantizationSpec) -> bool:
    is_fp8 = str(inputs.format) == "fp8_e4m3"
    spans = (-1, ..., FP8_BLOCK) if is_fp8 else (-1, ...)  # of the inputs that share a scale
    if inputs.dynamic:
        runnable = inputs.block in [(1, span) for span in spans] and (is_fp8 or str(inputs.format) == "int8")
    else:
        runnable = inputs.block is None and (is_fp8 or inputs.format.name == "int8")
    centred = is_fp8 or weights.symmetric
    return runnable and centred and weights.dtype == inputs.dtype and (weights.block or (-1,))[-1] in spans
