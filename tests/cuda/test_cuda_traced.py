"""Traces each op at one size and runs it at others, as torch.compile and AOTInductor do."""

import math
import symtable

import pytest
import torch
from cuda_support import INTERPRETED, decibels, low_bit_weights, needs_gpu, randn, random_bytes
from test_cuda_compiled import compiling
from torch._functorch.aot_autograd import aot_export_module
from torch._higher_order_ops import triton_kernel_wrap
from torch._inductor.codegen.wrapper import user_defined_triton_kernel_transitive_closure_source_code as source_of

import pt2e_quant as pq
from pt2e_quant.kernels.cuda import Epilogue, Prologue, cards, load, packing

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(INTERPRETED, reason="the interpreter's kernels cannot be traced")
SIZES = (1, 2, 16, 17, 128, 129, 2048)


class Op(torch.nn.Module):
    """One of the ops, for [rows, 1024] floats. Each row has a size of its own, and so needs its own scale."""

    def __init__(self, name):
        super().__init__()
        self.name, self.ops = name, load()
        self.narrow = low_bit_weights(randn(256, 1024), "uint4", (1, 128))[0]
        self.weight, self.scale, self.vector = random_bytes(64, 1024), randn(64, 1), randn(1024)
        self.sums = packing.weight_sums(self.weight)

    def forward(self, x):
        ops, norm = self.ops, Prologue("rms_norm", self.vector, 1e-5)
        if self.name == "narrow":
            return ops.narrow_linear(x, *self.narrow, *Epilogue(), *norm)
        if self.name == "experts":
            return ops.narrow_experts(x, x[:, :4].argmax(1), 4, *self.narrow)
        codes, scale, zero = ops.quantize_dynamic(x, torch.int8, False, 0)
        if self.name == "scaled":
            return ops.scaled_linear(codes, scale, zero, self.weight, self.scale, self.sums, x.dtype, *Epilogue())
        groups = 64 if self.name == "depthwise" else 1
        weight = self.weight[:, : 3 * 64 // groups].reshape(64, 3, -1)
        operands = (codes.view(-1, 16, 64), scale, zero, weight, self.scale, self.sums)
        return ops.int8_conv(*operands, [1], [1, 1], [1], groups, x.dtype, *Epilogue())


each_op = pytest.mark.parametrize("name", ["narrow", "experts", "scaled", "convolution", "depthwise"])


def rows(count):
    return (randn(count, 1024) * randn(count, 1).exp()).half()


def opened(op):
    """Return the graph that Inductor would get, traced with one row."""
    with torch.fx.experimental._config.patch(backed_size_oblivious=True):  # so that a size of 1 stays dynamic
        program = torch.export.export(op, (rows(1),), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
        *constants, x = (node.meta["val"] for node in program.graph.find_nodes(op="placeholder"))
        with x.fake_mode:
            graph = aot_export_module(program.graph_module, (*constants, x), trace_joint=False)[0]
    return graph, [program.constants[name] for name in program.graph_signature.lifted_tensor_constants]


class Recorder(torch.fx.Interpreter):
    """Runs a traced graph, and lists the kernels that it would start, with their arguments."""

    def run(self, *inputs):
        self.started = []
        super().run(*inputs)
        return self.started

    def call_function(self, target, args, kwargs):
        if "kernel_idx" not in kwargs:
            return super().call_function(target, args, kwargs)
        table = triton_kernel_wrap.kernel_side_table
        kernel = table.get_kernel(kwargs["kernel_idx"])
        arguments = table.get_constant_args(kwargs["constant_args_idx"]) | kwargs["kwargs"]
        assert not {"x", "weight"} & set(kwargs["tensors_to_clone"]), "an input counts as written, and is copied"
        if math.prod(kwargs["grid"][0]):
            self.started.append((kernel.fn if isinstance(kernel, triton.runtime.Autotuner) else kernel, arguments))
        return {name: arguments[name] for name in kwargs["tensors_to_clone"]}


@pytest.mark.skipif(torch.cuda.is_available(), reason="the next tests run the compiled code itself")
@each_op
def test_a_graph_traced_with_one_row_starts_the_kernels_that_suit_each_size(name):
    with compiling.compiling_for(cards.H100):
        graph, constants = opened(Op(name))
        heights = []
        for size in SIZES:
            started = Recorder(graph).run(*constants, rows(size))
            (product,) = [arguments for _, arguments in started if "weight" in arguments]
            assert product["M"] == size * (16 if name in ("convolution", "depthwise") else 1)
            assert product.get("scale_rows", size) == size
            heights.append(product["BLOCK_M"])
            for kernel, _ in started:  # Inductor copies a kernel's source, with all that it names
                module = symtable.symtable(source_of(kernel), "kernel", "exec")
                used = {name for function in module.get_children() for name in function.get_globals()}
                assert used <= {*module.get_identifiers(), "tl", "triton", "range", "float", "min"}
    if name not in ("convolution", "depthwise"):
        assert heights[0] == 1
        assert heights[-1] >= 64


@needs_gpu
@each_op
def test_a_package_of_one_row_is_right_for_any_number(name, tmp_path):
    op = Op(name)
    pq.export_aoti(op, (rows(1),), tmp_path / "op.pt2", dynamic_shapes=[{0: torch.export.Dim("rows", max=4096)}])
    loaded = pq.load_aoti(tmp_path / "op.pt2")
    for x in map(rows, SIZES):
        assert decibels(loaded(x), op(x)) > 55


@needs_gpu
@each_op
def test_compiled_code_is_right_for_any_number_of_rows(name):
    op = Op(name)
    torch.compiler.reset()
    compiled, first = torch.compile(op, fullgraph=True), rows(5)
    torch._dynamo.mark_dynamic(first, 0)
    compiled(first)
    with torch.compiler.set_stance("fail_on_recompile"):
        for x in map(rows, SIZES[1:]):
            assert decibels(compiled(x), op(x)) > 55
