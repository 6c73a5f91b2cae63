"""Each kernel against dequantize-then-compute in float64."""

import pytest
import torch
import torch.nn.functional as F
from cuda_support import (
    BF16,
    DECIBELS,
    DEVICE,
    INTERPRETED,
    ON_GPU,
    decibels,
    low_bit_weights,
    needs_fp8,
    needs_gpu,
    randn,
    random_bytes,
    runs_kernels,
)

import pt2e_quant as pq
from pt2e_quant.kernels.cuda import Epilogue, Prologue, cards, load, packing, tiles
from pt2e_quant.numerics.affine import QParams
from pt2e_quant.numerics.formats import FORMATS
from support import ACTIVATIONS

pytestmark = runs_kernels
FP8 = torch.float8_e4m3fn
FP8_DECIBELS = 50 if ON_GPU else 100  # Hopper sums fp8 products with about 14 bits
PLAIN = Epilogue()


@pytest.fixture(scope="module")
def ops():
    return load()


def int8_operands(rows, outputs, inputs, scale_rows):
    x, weight = random_bytes(rows, inputs), random_bytes(outputs, inputs)
    x_scale, weight_scale = (randn(count, 1).abs() / 100 + 0.001 for count in (scale_rows, outputs))
    zero = random_bytes(scale_rows, 1).int()
    expected = ((x.double() - zero) * x_scale) @ (weight.double() * weight_scale).T
    return (x, x_scale, zero, weight, weight_scale, packing.weight_sums(weight)), expected


@pytest.mark.parametrize("per_token", [False, True])
@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (3, 50, 37), (16, 20, 1200), (17, 64, 256), (70, 130, 144), (600, 70, 16)]
)
def test_int8_linear(ops, shape, per_token):
    operands, expected = int8_operands(*shape, shape[0] if per_token else 1)
    assert decibels(ops.scaled_linear(*operands, torch.float32, *PLAIN), expected) > 130


def test_the_longest_int8_sum_is_exact_and_a_longer_one_is_refused(ops):
    def product(inputs):
        x, weight = (torch.full((1, inputs), -128, dtype=torch.int8, device=DEVICE) for _ in range(2))
        one, zero = torch.ones(1, 1, device=DEVICE), torch.full((1, 1), 127, dtype=torch.int32, device=DEVICE)
        return ops.scaled_linear(x, one, zero, weight, one, packing.weight_sums(weight), torch.float32, *PLAIN)

    longest = packing.LONGEST_INT8_SUM // 128 * 128
    assert product(longest).item() == 255 * 128 * longest
    with pytest.raises(pq.QuantizationError, match="overflow"):
        product(longest + 128)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_epilogue(ops, activation):
    operands, product = int8_operands(9, 40, 16, 9)
    bias, residual = randn(40), randn(9, 40, dtype=torch.float16)
    expected = ACTIVATIONS[activation](product + bias + residual).clamp(-0.9, 4)
    epilogue = Epilogue(bias, residual, activation, 0.25, -0.9, 4.0)
    assert decibels(ops.scaled_linear(*operands, torch.float32, *epilogue), expected) > 100

    rounding = packing.rounding(0.02, -100, FORMATS["int8"].with_range(-127, 90), DEVICE)
    codes = ops.scaled_linear(*operands, torch.float32, *epilogue._replace(requantize=rounding))
    assert codes.dtype == torch.int8
    assert (codes - (expected / 0.02 - 100).clamp(-127, 90)).abs().max() < 0.501


@pytest.mark.parametrize(("dtype", "symmetric"), [(torch.int8, False), (torch.float8_e4m3fn, True)])
@pytest.mark.parametrize("width", [40, 20000])
def test_a_nan_reaches_its_own_rows_scale(ops, dtype, symmetric, width):
    x = randn(3, width)
    x[1, 7] = torch.nan
    assert ops.quantize_dynamic(x, dtype, symmetric, 0)[1].flatten().isfinite().tolist() == [True, False, True]


def test_static_quantization_rounds_ties_to_even_and_saturates(ops):
    x = torch.cat([torch.arange(-1100, 1100) / 16, torch.tensor([1e30, -torch.inf])]).to(DEVICE)
    codes = ops.quantize_static(x, packing.rounding(0.25, 3, FORMATS["int8"], DEVICE), torch.int8)
    assert torch.equal(codes, ((x * 4).round() + 3).clamp(-128, 127).to(torch.int8))


@needs_fp8
def test_every_half_rounds_to_the_fp8_that_torch_gives(ops):
    x = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.float16).nan_to_num(0).to(DEVICE)
    codes = ops.quantize_static(x, packing.rounding(1.0, 0, FORMATS["fp8_e4m3"], DEVICE), FP8)
    assert torch.equal(codes.float(), x.float().clamp(-448, 448).to(FP8).float())


@pytest.mark.parametrize("shape", [(1, 1), (2, 5, 100), (3, 4500), (2, 40000)])
def test_quantization_per_token_is_the_converted_graphs(ops, shape):
    x = randn(*shape) + randn(*shape[:-1], 1)
    x[0] *= len(x) == 1
    codes, scale, zero = ops.quantize_dynamic(x, torch.int8, False, 0)
    standard = torch.ops.quantized_decomposed
    expected_scale, expected_zero = standard.choose_qparams_per_token_asymmetric(x, torch.int8)
    torch.testing.assert_close(scale.double(), expected_scale, rtol=1e-6, atol=0)
    assert torch.equal(zero.long(), expected_zero)
    assert (codes - (x / expected_scale + expected_zero).clamp(-128, 127)).abs().max() < 0.501


@pytest.mark.parametrize("dtype", [torch.float16, BF16])
@pytest.mark.parametrize("group", [0, 128])
@pytest.mark.parametrize("format", ["int8", pytest.param("fp8_e4m3", marks=needs_fp8)])
def test_symmetric_dynamic_quantization(ops, format, group, dtype):
    x = randn(2, 9, 300, dtype=dtype)
    x[0, 0] = 0
    codes, scale, zero = ops.quantize_dynamic(x, FORMATS[format].dtype, True, group)
    qparams = torch.ops.pt2e_quant.choose_qparams(
        x, format, FORMATS[format].min, FORMATS[format].max, [1, 1, group or -1], True
    )
    expected = pq.quantize_tensor(x, format, (1, 1, group or -1), scale=qparams[0])
    assert torch.equal(scale, qparams[0])
    assert not zero.any()
    assert torch.equal(codes.float(), expected.int_repr().float())


def fp8_operands(x_shape, outputs, x_block, weight_block):
    x = pq.quantize_tensor(randn(*x_shape), "fp8_e4m3", x_block and (*[1] * (len(x_shape) - 1), x_block))
    weight = pq.quantize_tensor(randn(outputs, x_shape[-1]) * randn(outputs, 1), "fp8_e4m3", weight_block)
    operands = (x.int_repr(), x.q_scale(), None, weight.int_repr(), weight.q_scale(), None)
    return operands, x.dequantize().double() @ weight.dequantize().double().T


@needs_fp8
@pytest.mark.parametrize(
    ("x_shape", "outputs"), [((45,), 7), ((3, 1200), 140), ((2, 3, 5, 300), 140), ((70, 256), 130)]
)
@pytest.mark.parametrize("blocks", [(None, None), (-1, (1, -1)), (128, (128, 128)), (-1, (1, 128))], ids=str)
def test_fp8_linear(ops, x_shape, outputs, blocks):
    operands, expected = fp8_operands(x_shape, outputs, *blocks)
    assert decibels(ops.scaled_linear(*operands, torch.float32, *PLAIN), expected) > FP8_DECIBELS


@needs_fp8
@pytest.mark.parametrize("blocks", [(None, None), (-1, (1, -1))], ids=["per tensor", "by rows"])
def test_fp8_linear_agrees_with_scaled_mm(ops, blocks):
    operands, _ = fp8_operands((32, 256), 48, *blocks)
    x, x_scale, _, weight, weight_scale, _ = operands
    expected = torch._scaled_mm(x, weight.T, x_scale, weight_scale.view(1, -1), out_dtype=torch.bfloat16)
    assert decibels(ops.scaled_linear(*operands, torch.float32, *PLAIN), expected) > 48


@pytest.mark.parametrize("per_image", [False, True])
@pytest.mark.parametrize(
    ("channels", "outputs", "size", "kernel", "stride", "padding", "dilation", "groups"),
    [
        (3, 20, (9, 8), (5, 3), (2, 1), (2, 1), (1, 2), 1),
        (32, 70, (6, 7), (3, 3), (1, 1), (1, 1), (1, 1), 1),
        (16, 16, (5, 5), (1, 1), (2, 2), (0, 0), (1, 1), 1),
        (12, 18, (11,), (4,), (3,), (5,), (2,), 3),
        (4, 8, (3, 4, 5), (2, 3, 2), (1, 2, 1), (1, 0, 1), (2, 1, 1), 4),
        (40, 40, (7, 6), (3, 3), (2, 1), (1, 2), (1, 2), 40),
    ],
)
def test_int8_convolution(ops, channels, outputs, size, kernel, stride, padding, dilation, groups, per_image):
    x, weight = random_bytes(2, channels, *size), random_bytes(outputs, channels // groups, *kernel)
    ones, bias = [1] * (len(size) + 1), randn(outputs)
    x_scale, weight_scale = (randn(count, *ones).abs() / 100 for count in (1 + per_image, outputs))
    zero = random_bytes(1 + per_image, *ones).int()
    convolve = (F.conv1d, F.conv2d, F.conv3d)[len(size) - 1]
    values = ((x.double() - zero) * x_scale, weight.double() * weight_scale, bias.double())
    expected = convolve(*values, stride, padding, dilation, groups)
    operands = (x.movedim(1, -1), x_scale, zero, weight.movedim(1, -1), weight_scale, packing.weight_sums(weight))
    y = ops.int8_conv(*operands, stride, padding * 2, dilation, groups, torch.float32, *Epilogue(bias))
    assert decibels(y.movedim(-1, 1), expected) > 120


NARROW_FORMATS = [
    *((f"int{bits}", (1, 32), {"symmetric": True}) for bits in range(2, 9)),
    ("uint1", (1, 64), {"float_offset": True}),
    ("uint1", (1, -1), {"scale": 0.5, "zero_point": 0.5}),
    ("uint4", (1, 128), {}),
    ("uint4", (1, 128), {"float_offset": True}),
    ("int3", (1, 96), {}),
    ("int5", (1, 64), {}),
    ("uint4", (1, 16), {}),
    ("uint3", (1, 48), {"float_offset": True}),
    ("fp4_e2m1", (1, 16), {}),
    ("fp6_e3m2", (1, -1), {}),
    ("uint8", (1, -1), {}),
    ("int8", (-1, -1), {"symmetric": True}),
    *((name, (1, 32), {}) for name in ("fp6_e3m2", "fp6_e2m3", "fp4_e2m1", "fp8_e5m2")),
    ("fp8_e4m3", (128, 128), {}),
]


@pytest.mark.parametrize("dtype", [torch.float16, BF16])
@pytest.mark.parametrize("rows", [1, 17])
@pytest.mark.parametrize(("format", "block", "options"), NARROW_FORMATS, ids=str)
def test_narrow_formats(ops, format, block, options, rows, dtype):
    packed, weight = low_bit_weights(randn(50, 200), format, block, **options)
    x = randn(rows, 200, dtype=dtype)
    assert decibels(ops.narrow_linear(x, *packed, *PLAIN), x.double() @ weight.T) > DECIBELS[dtype]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, BF16])
@pytest.mark.parametrize(
    ("x_shape", "outputs"),
    [((1,), 1), ((1, 1100), 70), ((5, 1153), 20), ((2, 9, 1153), 3), ((64, 1024), 64), ((65, 131), 130), ((0, 8), 4)],
)
def test_narrow_shapes(ops, x_shape, outputs, dtype):
    packed, weight = low_bit_weights(randn(outputs, x_shape[-1]), "uint4", (1, 128))
    x, bias, residual = randn(*x_shape, dtype=dtype), randn(outputs), randn(*x_shape[:-1], outputs)
    y = ops.narrow_linear(x, *packed, *Epilogue(bias, residual, low=-20.0))
    assert y.dtype == dtype
    assert decibels(y, (x.double() @ weight.T + bias + residual).clamp(min=-20)) > DECIBELS[dtype]


@pytest.mark.parametrize("dtype", [torch.float16, BF16])
@pytest.mark.parametrize("rows", [1, 17])
@pytest.mark.parametrize("group", [16, 32], ids=["nvfp4", "mxfp4"])
def test_scales_that_e4m3_holds_are_stored_as_bytes_and_stay_exact(ops, group, rows, dtype):
    format, grid = FORMATS["fp4_e2m1"], (50, -(-200 // group))
    if group == 16:  # every finite e4m3 value, times a factor for the tensor
        scale = torch.randint(1, 127, grid, dtype=torch.uint8).view(FP8).float() * (torch.rand(()) / 1000)
    else:
        scale = 2.0 ** torch.randint(-20, -6, grid)
    q = pq.quantize_tensor(randn(50, 200) * scale.max(), format, (1, group), scale=scale.to(DEVICE))
    packed = packing.pack_low_bit(q.int_repr(), QParams(q.q_scale(), q.q_zero_point()), format, q.block)
    assert packed.group_scales.dtype == torch.uint8
    assert torch.equal(packing.gather(packed, torch.arange(50, device=DEVICE), 200, format), q.dequantize())
    x = randn(rows, 200, dtype=dtype)
    assert (
        decibels(ops.narrow_linear(x, 200, *packed, *PLAIN), x.double() @ q.dequantize().double().T) > DECIBELS[dtype]
    )


def prologue_case(name, rows, width, dtype):
    """Return a slice of a wider tensor, a prologue and its result."""
    x, other = (randn(1, rows, 2 * width, dtype=dtype) * 3).chunk(2, -1)
    vector = randn(width)
    if name == "rms_norm":
        return x, Prologue(name, vector, 0.1), F.rms_norm(x.double(), [width], vector.double(), 0.1)
    if name == "plain_norm":
        return x, Prologue("rms_norm", None, 0.1), F.rms_norm(x.double(), [width], None, 0.1)
    if name == "scale":
        return x, Prologue(name, vector), x.double() * vector
    return x, Prologue(name, other), ACTIVATIONS[name](x.double()) * other


PROLOGUES = ["rms_norm", "plain_norm", "scale", "silu", "sigmoid"]


@pytest.mark.parametrize("dtype", [torch.float16, BF16])
@pytest.mark.parametrize("rows", [1, 3, 20])
@pytest.mark.parametrize("name", PROLOGUES)
def test_narrow_prologues(ops, name, rows, dtype):
    packed, weight = low_bit_weights(randn(20, 700), "int4", (1, 128), symmetric=True)
    x, prologue, expected = prologue_case(name, rows, 700, dtype)
    assert decibels(ops.narrow_linear(x, *packed, *PLAIN, *prologue), expected @ weight.T) > DECIBELS[dtype]


@pytest.mark.parametrize(("width", "group"), [(300, 0), (300, 128), (17000, 0), (17000, 128)])
@pytest.mark.parametrize("name", PROLOGUES)
def test_quantizing_prologues(ops, name, width, group):
    x, prologue, expected = prologue_case(name, 2, width, torch.float32)
    codes, scale, _ = ops.quantize_dynamic(x, torch.int8, True, group, *prologue)
    largest = torch.stack([part.abs().amax(-1) for part in expected.split(group or width, -1)], -1)
    torch.testing.assert_close(scale.double(), largest / 127, rtol=1e-5, atol=0)
    assert (codes - expected / scale.repeat_interleave(group or width, -1)[..., :width]).abs().max() < 0.501


@pytest.mark.parametrize("dtype", [torch.float16, BF16])
@pytest.mark.parametrize(("rows", "count", "outputs"), [(0, 3, 8), (6, 5, 20), (19, 3, 70), (150, 5, 20)])
def test_experts(ops, rows, count, outputs, dtype):
    packed, weight = low_bit_weights(randn(count * outputs, 300), "uint4", (1, 64))
    x, prologue, values = prologue_case("silu", rows, 300, dtype)
    experts = torch.randint(-1, count + 1, (rows,), device=DEVICE)
    experts[experts == 1] = 2  # one gets no rows, and one many
    stack = F.pad(weight.view(count, outputs, 300), (0, 0, 0, 0, 1, 1))  # zeros for those that are not there
    y = ops.narrow_experts(x[0], experts, count, *packed, *prologue._replace(factor=prologue.factor[0]))
    assert decibels(y, torch.einsum("ri,roi->ro", values[0], stack[experts + 1])) > DECIBELS[dtype]


def test_scales_below_the_range_of_fp16_stay_exact(ops):
    packed, weight = low_bit_weights(randn(8, 128) * 1e-7, "int4", (1, 32), symmetric=True)
    x = randn(4, 128, dtype=torch.float16) * 5000
    assert decibels(ops.narrow_linear(x, *packed, *PLAIN), x.double() @ weight.T) > 58


def test_any_tiles_are_right_for_any_number_of_rows(ops, monkeypatch):
    """A package with dynamic shapes keeps its example's tiles, and autotuning may take any of the choices."""
    card = cards.card_for(DEVICE)
    packed, weight = low_bit_weights(randn(20, 1100), "int4", (1, 128), symmetric=True)
    for choice in {
        t for rows in (1, 9, 40, 4096) for t in tiles.for_low_bit(rows, 20, 1100, packing.Line(4, 4), 2, True, card)
    }:
        monkeypatch.setattr(tiles, "for_low_bit", lambda *_, choice=choice: [choice])
        x = randn(choice.rows + 1, 1100, dtype=torch.float16)
        assert decibels(ops.narrow_linear(x, *packed, *PLAIN), x.double() @ weight.T) > 58, choice
    operands, expected = int8_operands(130, 260, 144, 130)
    for choice in {t for rows in (16, 40, 4096) for t in tiles.for_bytes(rows, 4096, 144, False, True, card)}:
        monkeypatch.setattr(tiles, "for_bytes", lambda *_, choice=choice: [choice])
        assert decibels(ops.scaled_linear(*operands, torch.float32, *PLAIN), expected) > 130, choice


@needs_gpu
@pytest.mark.parametrize("rows", [1, 16, 64, 300, 2048])
@pytest.mark.parametrize(("outputs", "inputs"), [(6144, 4096), (4096, 14336)])
def test_llama_shapes_are_right_and_repeat_bit_for_bit(ops, rows, outputs, inputs):
    packed, weight = low_bit_weights(randn(outputs, inputs), "uint4", (1, 128))
    x = randn(rows, inputs, dtype=torch.bfloat16)
    y = ops.narrow_linear(x, *packed, *PLAIN)
    assert decibels(y, x.double() @ weight.T) > 40
    assert all(torch.equal(ops.narrow_linear(x, *packed, *PLAIN), y) for _ in range(5))
    operands, expected = int8_operands(rows, outputs, inputs, rows)
    assert decibels(ops.scaled_linear(*operands, torch.float32, *PLAIN), expected) > 130
    if torch.cuda.get_device_capability() >= (8, 9):
        for blocks in ((-1, (1, -1)), (128, (128, 128))):
            operands, expected = fp8_operands((rows, inputs), outputs, *blocks)
            assert decibels(ops.scaled_linear(*operands, torch.float32, *PLAIN), expected) > FP8_DECIBELS


@pytest.fixture
def _only_the_last_program(monkeypatch):
    """The interpreter would take hours over 2^31 elements. Memory that it does not touch is never allocated."""
    if INTERPRETED:
        from triton.runtime import interpreter

        builder, launch = interpreter.interpreter_builder, interpreter.GridExecutor.__call__

        def launch_last(executor, *args, **kwargs):
            grid, executor.grid = (*executor.grid, 1, 1)[:3], (1,)
            monkeypatch.setattr(builder, "set_grid_idx", lambda *_: setattr(builder, "grid_idx", [n - 1 for n in grid]))
            launch(executor, *args, **kwargs)

        monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_last)
        monkeypatch.setattr(interpreter.GridExecutor, "_restore_args_dev", lambda *_: None)


@pytest.mark.usefixtures("_only_the_last_program")
@pytest.mark.parametrize("op", ["static", "dynamic", "int8", "convolution", "narrow"])
def test_offsets_past_32_bits(ops, op):
    width = 256
    x = torch.empty(
        2**31 // width + 1, width, device=DEVICE, dtype=torch.int8 if op in ("int8", "convolution") else torch.float16
    )
    operands, expected = int8_operands(1, width, width, 1)
    x[-1] = operands[0][0]
    if op == "static":
        y, expected = ops.quantize_static(x, packing.rounding(1.0, 0, FORMATS["int8"], DEVICE), torch.int8), x[-1:]
    elif op == "dynamic":
        codes, scale, _ = ops.quantize_dynamic(x, torch.int8, True, 0)
        y, expected = codes[-1:] * scale[-1:], x[-1:]
    elif op == "int8":
        y = ops.scaled_linear(x, *operands[1:], torch.float16, *PLAIN)
    elif op == "convolution":
        _, x_scale, zero, weight, *rest = operands
        y = ops.int8_conv(x[None], x_scale, zero, weight[:, None], *rest, [1], [0, 0], [1], 1, torch.float16, *PLAIN)[0]
    else:
        packed, weight = low_bit_weights(randn(width, width), "int4", (1, 128))
        y, expected = ops.narrow_linear(x, *packed, *PLAIN), x[-1:].double() @ weight.T
    assert decibels(y[-1, -16:], expected[-1, -16:]) > 35


def test_operands_that_do_not_fit_are_refused(ops):
    (x, x_scale, *rest), _ = int8_operands(4, 8, 32, 4)
    with pytest.raises(pq.QuantizationError, match="takes 32 inputs"):
        ops.scaled_linear(x[:, :16], x_scale, *rest, torch.float32, *PLAIN)
    with pytest.raises(pq.QuantizationError, match="Scale per tensor"):
        ops.scaled_linear(x, x_scale[:2], *rest, torch.float32, *PLAIN)
    with pytest.raises(pq.QuantizationError, match="takes 32 inputs"):
        ops.narrow_linear(randn(1, 64), *low_bit_weights(randn(8, 32), "int4", (1, 32))[0], *PLAIN)


def test_results_need_no_gradient(ops):
    packed, _ = low_bit_weights(randn(8, 32), "int4", (1, 32))
    with torch.enable_grad():
        assert not ops.narrow_linear(randn(2, 32).requires_grad_(), *packed, *PLAIN).requires_grad


def test_autotuning_times_each_choice_once_and_keeps_the_winner(ops, monkeypatch, tmp_path):
    from pt2e_quant.kernels.cuda import tuning

    timed, measure = [], tuning.milliseconds if ON_GPU else lambda run: run() or -len(timed)
    monkeypatch.setattr(tuning, "milliseconds", lambda run: timed.append(run.args[-1]) or measure(run))
    monkeypatch.setattr(tuning, "_winners", {})
    monkeypatch.setenv("PT2E_QUANT_CACHE", str(tmp_path))
    operands, expected = int8_operands(4, 40, 32, 4)
    ops.scaled_linear(*operands, torch.float32, *PLAIN)
    assert not timed

    monkeypatch.setenv("PT2E_QUANT_AUTOTUNE", "1")
    for _ in range(2):
        tuning._winners.clear()  # as in a new process
        assert decibels(ops.scaled_linear(*operands, torch.float32, *PLAIN), expected) > 130
        assert timed == tiles.for_bytes(4, 40, 32, False, True, cards.card_for(DEVICE))
        assert ON_GPU or list(tuning._winners.values()) == timed[-1:]
