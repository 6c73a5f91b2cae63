"""The signatures of the x86 ops. The torch ops and the C entry points are both made from them.

Activations are contiguous and channels-last. A uint8 tensor comes with `[scale, zero point]`, and a float32
one with an empty list. Most ops end in an epilogue, which computes
`quantize(clamp(activation(value + residual)))`.
"""

NAMESPACE = "pt2e_quant_x86"

_EPILOGUE = (
    "Tensor? residual, float[] residual_qparams, str activation, float slope, float[] clamp, float[] output_qparams"
)
# A linear layer's float input may first pass through "layer_norm" or "rms_norm", with `factor` and `shift` as its
# weight and bias; "scale", a factor for each input; or a gate: the activation that `prologue` names, times `factor`.
_PROLOGUE = 'str prologue="none", Tensor? factor=None, Tensor? shift=None, float epsilon=0.'
# A float input is quantized on the fly, per row or image. A uint8 input's scale is a factor of `scales`.
_INPUT = "Tensor input, int zero_point"
# With [scale, zero point, first code, last code], a float input is quantized to 16 bits without a sign instead.
# In a convolution, a scale of 0 gives each image its own, which is then no factor of `scales`.
_WORDS = "float[] word_qparams=[]"
_CHANNELS = "Tensor weight_sums, Tensor scales, Tensor bias"
_PACKED = f"Tensor weight, Tensor limits, {_CHANNELS}, int inputs, int outputs"
_ROUTES = "Tensor experts, int count"
# `padding` lists what goes before each axis, then what goes after each.
_WINDOW = "int[] kernel, int[] stride, int[] padding"


def _grouped(name: str, tensor: str = "Tensor") -> str:
    """The arguments for a matrix of low-bit weights, as `grouped.pack` makes them."""
    return (
        f"{tensor} {name}, {tensor} {name}_group_scales, Tensor? {name}_group_zeros, {tensor} {name}_channels, "
        f"int {name}_outputs, int {name}_group_size, int {name}_mantissa_bits, float {name}_zero"
    )


ARGUMENTS = {
    "int8_linear": f"{_INPUT}, {_PACKED}, {_EPILOGUE}, {_PROLOGUE}, {_WORDS}",
    # Two int8_linear with float inputs, of which the first has no residual and gives floats.
    "int8_mlp": (
        "Tensor input, Tensor first_weight, Tensor first_limits, Tensor first_weight_sums, Tensor first_scales, "
        "Tensor first_bias, int first_inputs, str first_activation, float first_slope, float[] first_clamp, "
        f"{_PACKED}, {_EPILOGUE}, {_PROLOGUE}"
    ),
    "int8_conv": f"{_INPUT}, {_PACKED}, {_WINDOW}, int[] dilation, Tensor? winograd_key, {_EPILOGUE}, {_WORDS}",
    "int8_depthwise_conv": (
        f"{_INPUT}, Tensor weight, {_CHANNELS}, int inputs, {_WINDOW}, int[] dilation, {_EPILOGUE}, {_WORDS}"
    ),
    "int8_pointwise": f"Tensor input, float[] input_qparams, {_EPILOGUE}",
    # A formula of floats and bools of any strides, which broadcast. `operations` has names with spaces between them.
    # Each has three `operands`, which count through the tensors, the numbers and the earlier results. The names are
    # "add", "sub", "mul", "div", "maximum", "minimum", "abs", "sqrt", "where" and the activations, with a slope.
    "elementwise": f"Tensor[] tensors, float[] numbers, str operations, int[] operands, {_EPILOGUE}",
    # The "sum", "mean" or Euclidean "norm" of floats over the axes from `begin` to before `end`, which remain as ones.
    "reduce": "Tensor input, str reduction, int begin, int end",
    # As torch's along the last axis, for floats. Both take any strides.
    "gather": "Tensor input, Tensor index",
    # Quantizes floats of shape [batch, a few channels, *sizes], and moves the channels last.
    "int8_image": f"Tensor input, {_EPILOGUE}",
    # Joins floats along their channels, and gives each channel a factor and then a shift. Both end in 16 spare values.
    "int8_affine": f"Tensor[] parts, Tensor factors, Tensor shifts, {_EPILOGUE}",
    # Joins bytes, or floats, of any strides. With one part it is a copy.
    "int8_cat": "Tensor[] parts, int axis",
    # Resizes [..., height, width, channels] as torch's `interpolate` does, to a size, or by factors if there is none.
    # The modes are "nearest" and "nearest_exact", which only copy, "bilinear" and "bilinear_at_corners".
    "resize": f"Tensor input, float[] input_qparams, str mode, SymInt[] size, float[] factors, {_EPILOGUE}",
    # Samples [batch, height, width, channels] floats of any strides as torch does by default: bilinear, with zeros.
    "grid_sample": "Tensor input, Tensor grid, bool at_corners",
    # `factors` has one for each channel of each image, or one for each pixel.
    "gate": f"Tensor input, float[] input_qparams, Tensor factors, {_EPILOGUE}",
    "group_norm": f"Tensor input, int groups, Tensor? weight, Tensor? bias, float epsilon, {_EPILOGUE}",
    # Along the last axis, and along any other. What is below 2 ** -60 of a row's largest becomes zero.
    "softmax": f"Tensor input, {_EPILOGUE}",
    "inner_softmax": "Tensor input, int axis",
    # For a norm whose result more than one op reads, or that gives bytes. `sources` lists the input's row that each row
    # of the result comes from, or -1 for zeros. With those, the input may be bytes that have `output_qparams`.
    "prologue": f"Tensor input, {_PROLOGUE}, float[] output_qparams=[], Tensor? sources=None",
    # The pooling ops take floats too.
    "int8_max_pool": f"Tensor input, {_WINDOW}, int[] dilation, bool ceil_mode",
    "int8_avg_pool": (
        f"Tensor input, float[] input_qparams, {_WINDOW}, bool ceil_mode, bool count_include_pad, {_EPILOGUE}"
    ),
    "int8_adaptive_avg_pool": f"Tensor input, float[] input_qparams, int[] size, {_EPILOGUE}",
    "int8_matmul": f"Tensor a, float[] a_qparams, Tensor b, float[] b_qparams, {_EPILOGUE}",
    "grouped_linear": f"Tensor input, bool quantize_input, int inputs, {_grouped('weight')}, {_EPILOGUE}, {_PROLOGUE}",
    # Each row meets one of the `count` matrices of a stack, or gives zeros if there is none of its number.
    "grouped_experts": f"Tensor input, bool quantize_input, int inputs, {_grouped('weight')}, {_ROUTES}, {_PROLOGUE}",
    "int8_experts": f"Tensor input, {_PACKED}, {_ROUTES}, {_PROLOGUE}",
    # For an input of [..., count, inputs], each of whose `count` rows meets its own matrix.
    "grouped_batched": f"Tensor input, bool quantize_input, int inputs, {_grouped('weight')}",
    "int8_batched": f"Tensor input, {_PACKED}",
    # They dequantize rows of a table. int8 codes are a plain matrix, or packed as for int8_linear.
    "int8_lookup": "Tensor rows, Tensor weight, Tensor scales, int inputs",
    "grouped_lookup": f"Tensor rows, int inputs, {_grouped('weight')}",
    # Gives [steps + 1, batch, hidden]: each step's output, padded if it is projected, and an LSTM's last memory.
    "recurrent": (
        "Tensor from_input, Tensor first_output, Tensor? first_memory, str cell, bool reverse, "
        f"{_grouped('weight')}, {_grouped('projection', 'Tensor?')}"
    ),
    # Takes [batch, heads, tokens, features] with any strides, and gives [batch, tokens, heads, features].
    # With `may_round`, floats may be multiplied in 16 bits. `bias` is added to a mask of floats.
    "attention": (
        "Tensor query, float[] query_qparams, Tensor key, float[] key_qparams, Tensor value, float[] value_qparams, "
        f"Tensor? mask, bool causal, bool skip_masked_keys, float scale, {_EPILOGUE}, bool may_round=False, "
        "Tensor? bias=None"
    ),
    # The same on floats, with a layer of the KV cache at the addresses in `state`. It appends any keys and values, and
    # is causal if there are some. torch does not see that write, so only lowering/x86/cache.py may call this.
    "cached_attention": (
        "Tensor query, Tensor? key, Tensor? value, Tensor state, int layer, int value_features, float scale, "
        "int window=0, Tensor? bias=None, float softcap=0., Tensor? sinks=None, Tensor? cos=None, Tensor? sin=None"
    ),
}


def parameters(op: str) -> list[tuple[str, str]]:
    """Return the type and the name of each of an op's arguments."""
    return [(kind, name.partition("=")[0]) for kind, name in map(str.split, ARGUMENTS[op].split(","))]
