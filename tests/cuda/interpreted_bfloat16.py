"""Gives Triton's interpreter the bfloat16 operations that the kernels use. It takes those numbers for integers."""

from types import SimpleNamespace

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle


def teach(monkeypatch):
    cast, dot, binary = InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot, InterpreterBuilder.binary_op

    def cast_impl(self, value, to):
        return _rounded(_widened(value).data) if to.scalar == tl.bfloat16 else cast(self, _widened(value), to)

    def binary_op(self, left, right, op):
        assert left.dtype != tl.bfloat16, "arithmetic in bfloat16 is not taught"
        return binary(self, left, right, op)

    def create_inline_asm(self, code, constraints, operands, *_):
        assert code == "fma.rn.bf16x2 $0, $1, $2, $3;"
        a, b, c = (_widened(each).data.astype(np.float64) for each in operands)
        return SimpleNamespace(get_result=lambda index: _rounded(a * b + c))

    taught = {
        "cast_impl": cast_impl,
        "binary_op": binary_op,
        "create_inline_asm": create_inline_asm,
        "create_dot": lambda self, a, b, *rest: dot(self, _widened(a), _widened(b), *rest),
    }
    for name, method in taught.items():
        monkeypatch.setattr(InterpreterBuilder, name, method)


def _widened(value):
    if value.dtype != tl.bfloat16:
        return value
    return TensorHandle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _rounded(numbers):
    return TensorHandle(torch.tensor(numbers).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)
