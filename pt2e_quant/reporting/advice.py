"""What to try on a layer that has much error."""

from pt2e_quant.layers.kind import Affine, Gemm
from pt2e_quant.layers.records import Layer
from pt2e_quant.reporting.histograms import Histogram

_NOTABLE_CLIPPING = 1e-4


def advice_for(layer: Layer, inputs: Histogram | None) -> list[str]:
    """List remedies, the likeliest first."""
    if layer.op in {op.__name__ for op in Gemm.ops - Affine.ops}:  # it has no bias, and no channels to rescale
        return ['Try "gptq", smaller groups, or more bits for it.']
    tips = []
    if inputs and inputs.clipped > _NOTABLE_CLIPPING:
        tips.append(f'{inputs.clipped:.2%} of its inputs are clipped. Calibrate on more varied data, or use "best".')
    if inputs and _has_outliers(inputs) and layer.activations.startswith(("int8", "uint8", "dynamic")):
        per_token = ', or "w8a8-dynamic" for it' * (layer.op == "linear" and layer.detail.input_range is not None)
        tips.append(f'A few large inputs stretch its range. Try "smoothquant"{per_token}.')
    if layer.weights.endswith("per tensor"):
        tips.append('Its weights share one scale. Try "equalize", or scales per channel.')
    if layer.weights and not layer.weights.startswith(("int8", "uint8", "float")):
        tips.append('Its weights have few bits. Try "gptq" and "awq", smaller groups, or 8 bits for it.')
    elif layer.weights and layer.multiply_adds:
        tips.append('Try "gptq", which also corrects its bias.')
    wider = '"w8a16" or float' if layer.detail.input_range else "float"
    return [*tips, f"Give it {wider} in a recipe, or let tune decide."]


def _has_outliers(inputs: Histogram) -> bool:
    """Say whether nearly all values lie within an eighth of the range."""
    return sum(sorted(inputs.counts)[-len(inputs.counts) // 8 :]) > 0.995 * sum(inputs.counts)
