"""The layers that our x86 and CUDA kernels run, and what they fuse into them. The lowerings use these patterns too."""

from torch.fx import Node

from pt2e_quant import patterns
from pt2e_quant.graph import ops
from pt2e_quant.graph.nodes import arguments, operand, same_shape, value
from pt2e_quant.layers.kind import Affine, Table
from pt2e_quant.layers.kinds.batched import Batched
from pt2e_quant.layers.kinds.experts import Experts
from pt2e_quant.layers.kinds.recurrent import Recurrent
from pt2e_quant.patterns import Pattern, Step


def _is_residual(add: Node) -> bool:
    a, b = operand(add), operand(add, 1)
    return a is not b and value(a).dtype == value(b).dtype and same_shape(a, b)


RESIDUAL = patterns.ADD.where(_is_residual)
ACTIVATION = Step(ops.ACTIVATIONS)
EPILOGUE = (RESIDUAL, ACTIVATION, patterns.CLAMP)
LAYER = patterns.layer(Affine.ops, then=EPILOGUE)
RECURRENT = Pattern(patterns.layer(Recurrent.ops).first.where(lambda node: "batch_first" in arguments(node)))
TABLE = patterns.layer(Table.ops)
EXPERTS = patterns.layer(Experts.ops)
BATCHED = patterns.layer(Batched.ops)
