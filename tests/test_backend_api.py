"""What the author of a backend uses."""

import pytest
import torch
from torch import nn

import pt2e_quant as pq
from pt2e_quant.quantizers import X86Quantizer, XNNPACKQuantizer
from support import Net, batches, calls, converted, mlp, name_of, op_counts, prepared, small_resnet, sqnr

aten = torch.ops.aten
BYTES = pq.QuantizationSpec("uint8", observer=pq.HistogramObserver)
WEIGHTS = pq.QuantizationSpec("int8", block=(1, -1), symmetric=True)


class AuthorsQuantizer(pq.Quantizer):
    def annotate(self, model):
        for pattern in (pq.patterns.conv(then=pq.patterns.RELU), pq.patterns.linear(then=pq.patterns.RELU)):
            for match in pattern.find(model):
                bias = pq.DerivedQuantizationSpec("int32", [match.input_edge, match.weight_edge], pq.product_of_scales)
                match.annotate(input=BYTES, weight=WEIGHTS, bias=bias, output=BYTES)
        for match in pq.patterns.op(aten.sigmoid).find(model):
            match.annotate(input=BYTES, output=pq.FixedQParamsQuantizationSpec("uint8", scale=1 / 256, zero_point=0))
        for match in pq.patterns.cat().find(model):
            shared = pq.SharedQuantizationSpec(match.input_edge)
            match.annotate(input=[BYTES] + [shared] * (len(match.inputs) - 1), output=shared)


@torch.library.custom_op("author::linear", mutates_args=())
def authors_linear(
    codes: torch.Tensor, zero_point: int, weight: torch.Tensor, bias: torch.Tensor | None, scales: torch.Tensor
) -> torch.Tensor:
    return ((codes.long() - zero_point) @ weight.long().T + (0 if bias is None else bias)) * scales


authors_linear.register_fake(
    lambda codes, zero_point, weight, bias, scales: scales.new_empty(*codes.shape[:-1], len(weight))
)


def lower_linear(match, build):
    x, weight, bias = (match.quantized(node) for node in (match.input, match.weight, match.bias))
    scales = build.constant(x.scale * weight.scale)
    return build.call(torch.ops.author.linear.default, x.codes, x.zero_point, weight.codes, bias and bias.codes, scales)


class Annotating(pq.Quantizer):
    """Annotates nodes by name, in the way that torchao's quantizers do."""

    def __init__(self, annotations):
        self.annotations = annotations

    def annotate(self, model):
        nodes = {node.name: node for node in model.graph.nodes}
        for name, annotation in self.annotations(nodes).items():
            nodes[name].meta["quantization_annotation"] = annotation


def three_branches():
    return Net(lambda m, x: torch.cat([x.sin(), x.exp(), x.abs() * 9]))


def quantize_parameters(model):
    return {node.args[0].name: node.args[1:3] for node in calls(model) if name_of(node) == "quantize_per_tensor"}


def test_derived_fixed_and_shared_specs():
    model = Net(
        lambda m, x: m.c(torch.cat([m.a(x).relu(), m.b(x) * 4], 1)).sigmoid(),
        a=nn.Linear(8, 8),
        b=nn.Linear(8, 8),
        c=nn.Linear(16, 4),
    )
    data = batches(32, 8)
    result = converted(model, data, AuthorsQuantizer())
    parameters = quantize_parameters(result)
    assert parameters["sigmoid"] == (1 / 256, 0)
    assert parameters["relu"] == parameters["cat"]
    x, weight, bias = (node.args for node in next(n for n in calls(result) if name_of(n) == "linear").args)
    assert result.get_buffer(bias[0].target).dtype == torch.int32
    torch.testing.assert_close(result.get_buffer(bias[1].target), x[1] * result.get_buffer(weight[1].target))
    assert sqnr(result(*data[0]), model(*data[0])) > 30


def test_a_derived_bias_never_overflows():
    model, data = nn.Linear(8, 4).eval(), batches(16, 8)
    model.weight.mul_(1e-9)
    assert sqnr(converted(model, data, AuthorsQuantizer())(*data[0]), model(*data[0])) > 35


def test_sharing_is_transitive_and_may_point_forward():
    def annotations(nodes):
        last_edge = (nodes["mul"], nodes["cat"])
        return {
            "sin": pq.QuantizationAnnotation(output_qspec=pq.SharedQuantizationSpec(nodes["exp"])),
            "exp": pq.QuantizationAnnotation(output_qspec=pq.SharedQuantizationSpec(last_edge)),
            "cat": pq.QuantizationAnnotation(
                {nodes["mul"]: pq.QuantizationSpec(dtype=torch.int8, qscheme=torch.per_tensor_affine)}
            ),
        }

    data = batches(50)
    parameters = quantize_parameters(converted(three_branches(), data, Annotating(annotations)))
    everything = torch.cat([three_branches()(*args) for args in data])
    assert parameters["sin"] == parameters["exp"] == parameters["mul"]
    assert parameters["sin"][0] == pytest.approx(float(everything.max() - everything.min()) / 255)


@pytest.mark.parametrize(
    ("spec_of", "message"),
    [
        (lambda other: pq.SharedQuantizationSpec(other), "Shared specs form a cycle.*'(sin|exp)'.*'(sin|exp)'"),
        (
            lambda other: pq.DerivedQuantizationSpec("int8", [other], pq.product_of_scales),
            "Derived specs form a cycle.*'(sin|exp)'",
        ),
        (lambda other: pq.SharedQuantizationSpec(other.args[0]), "'sin' shares.*has no spec"),
        (lambda other: pq.QuantizationSpec("int8", (2, 2, 2)), "'sin'.*more axes"),
    ],
)
def test_impossible_specs_name_their_nodes(spec_of, message):
    def annotations(nodes):
        return {
            a: pq.QuantizationAnnotation(output_qspec=spec_of(nodes[b])) for a, b in (("sin", "exp"), ("exp", "sin"))
        }

    with pytest.raises(pq.QuantizationError, match=message):
        prepared(three_branches(), batches(5), Annotating(annotations))


def test_two_specs_for_one_tensor_conflict():
    class Twice(pq.Quantizer):
        def annotate(self, model):
            match = next(pq.patterns.linear().find(model))
            match.annotate(input=BYTES)
            match.annotate(input=pq.QuantizationSpec("int16"))

    with pytest.raises(pq.QuantizationError, match="Conflicting specs.*'0'"):
        prepared(mlp(), batches(2, 32), Twice())


def test_a_backend_lowers_to_its_authors_op_and_says_why_it_did_not():
    def check(match):
        return "it is too narrow" if match.quantized(match.weight).int_repr().shape[0] < 32 else None

    backend = pq.Backend(AuthorsQuantizer, [pq.Rule(pq.patterns.linear(), lower_linear, check)])
    model, data = mlp(), batches(8, 32)
    lowered = pq.quantize(model, data[0], data, backend=backend)
    assert sqnr(lowered(*data[0]), converted(model, data, AuthorsQuantizer())(*data[0])) > 50
    assert [(layer.kernel, layer.reason) for layer in pq.report(lowered).layers] == [
        ("author.linear", None),
        (None, "no kernel takes it: it is too narrow"),
    ]
    with pytest.raises(pq.QuantizationError, match="'2'.*too narrow"):
        pq.quantize(model, data[0], data, backend=backend, strict=True)


def test_conformance_check():
    assert all(
        pq.check_quantizer(pq.Backend(AuthorsQuantizer(), [pq.Rule(pq.patterns.linear(), lower_linear)])).values()
    )

    class QuantizesMasks(pq.Quantizer):
        def annotate(self, model):
            for match in pq.patterns.add().find(model):
                match.annotate(input=BYTES, output=BYTES)

    with pytest.raises(pq.QuantizationError, match="masked attention.*converted model has"):
        pq.check_quantizer(QuantizesMasks())


def formats(model):
    return {layer.name: layer.activations for layer in pq.report(model).layers}


def test_the_most_specific_selector_wins():
    class Special(nn.Linear):
        pass

    blocks = nn.ModuleList([mlp(32, 32, 32), mlp(32, 32, 32)])
    model = Net(
        lambda m, x: m.head(m.special(m.blocks[1](m.blocks[0](m.conv(x))))),
        conv=nn.Conv1d(4, 4, 1),
        blocks=blocks,
        special=Special(32, 32),
        head=nn.Linear(32, 4),
    )
    quantizer = (
        X86Quantizer()
        .set_module_name("blocks.1.2", "w8a8")
        .set_module_name("blocks.*.2", None)
        .set_module_name("blocks.0", "w8a16")
    )
    quantizer.set_module_type(Special, None).set_module_type(nn.Linear, "w8a8-dynamic").set_operator_type(
        aten.linear.default, "w8a16"
    )
    quantizer.set_operator_type(aten.conv1d, "w8a16")
    static, dynamic, wide = "int8 per tensor", "dynamic int8 per token", "int16 per tensor"
    assert formats(converted(model, batches(2, 4, 32), quantizer)) == {
        "conv": wide,
        "blocks.0.0": wide,
        "blocks.0.2": "float32",
        "blocks.1.0": dynamic,
        "blocks.1.2": static,
        "special": "float32",
        "head": dynamic,
    }


@pytest.mark.parametrize(
    ("select", "message"),
    [
        (lambda q: q.set_module_name("shortcat", None), "'shortcat'.*nearest are: shortcut"),
        (lambda q: q.set_module_type(nn.Conv1d, None), "'Conv1d'.*nearest are: Conv2d"),
        (lambda q: q.set_operator_type(aten.conv3d, None), "nearest are: aten.conv2d"),
        (lambda q: q.set_global(None), "annotated nothing"),
        (lambda q: q.set_global("w8a8-dinamic"), "Did you mean 'w8a8-dynamic'"),
        (
            lambda q: q.set_global("w8a16"),
            "XNNPACKQuantizer cannot run 'w8a16'. Use one of: w8a8, w8a8-dynamic, w4a8-dynamic",
        ),
    ],
)
def test_selectors_that_cannot_work(select, message):
    with pytest.raises(pq.QuantizationError, match=message):
        prepared(small_resnet(), batches(1, 3, 16, 16), select(XNNPACKQuantizer()))


def test_quantizers_compose_and_selectors_work_for_any_quantizer():
    first = AuthorsQuantizer().set_module_name("2", None)
    result = converted(mlp(), batches(4, 32), pq.ComposableQuantizer([first, X86Quantizer("w8a8-dynamic")]))
    assert formats(result) == {"0": "uint8 per tensor", "2": "dynamic int8 per token"}


def torchao_quantizer(name):
    if name == "x86":
        from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

        return x86.X86InductorQuantizer().set_global(x86.get_default_x86_inductor_quantization_config())
    if name == "vulkan":
        from executorch.backends.vulkan.quantizer import vulkan_quantizer as vulkan

        return vulkan.VulkanQuantizer().set_global(vulkan.get_symmetric_quantization_config())
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack

    config = xnnpack.get_symmetric_quantization_config(is_per_channel=True, is_dynamic=name == "xnnpack dynamic")
    return xnnpack.XNNPACKQuantizer().set_global(config)


@pytest.mark.parametrize("name", ["xnnpack", "xnnpack dynamic", "vulkan", "x86"])
def test_a_torchao_quantizer_gives_torchaos_result(name):
    from torchao.quantization.pt2e import quantize_pt2e as torchao

    model, data = Net(lambda m, x: m.net(x) * 0.5 + 1, net=small_resnet()), batches(2, 3, 16, 16)
    with torch._inductor.config.patch(pre_grad_custom_pass=None):  # importing torchao's x86 quantizer sets this
        ours = converted(model, data, torchao_quantizer(name))
        theirs = torchao.prepare_pt2e(torch.export.export(model, data[0]).module(), torchao_quantizer(name))
    for args in data:
        theirs(*args)
    assert sqnr(ours(*data[0]), torchao.convert_pt2e(theirs)(*data[0])) > 45
    assert op_counts(ours)["dequantize_per_channel"]
