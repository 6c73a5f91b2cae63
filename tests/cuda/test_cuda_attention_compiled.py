"""Compiles the attention kernels for GPUs that need not be there."""

import pytest
from test_cuda_compiled import BF16, FP16, FP32, checked_ptx, empty, pytestmark, target  # noqa: F401


@pytest.mark.parametrize(
    ("batch", "group", "width", "dtype", "window"), [(1, 4, 128, BF16, 0), (64, 1, 96, FP16, 512), (2, 2, 256, FP32, 0)]
)
def test_attention(target, batch, group, width, dtype, window):  # noqa: F811
    from pt2e_quant.kernels.cuda.ops.attention import append_and_attend

    query, key, angles = (empty(batch, heads, 1, width, dtype=dtype) for heads in (8 * group, 8, 1))
    append_and_attend(query, key, key, empty().long(), empty(4).long(), 0, 0.1, window, angles, angles)
    ptx = checked_ptx(target)
    assert len(target.launches) == (1 if batch == 64 else 2)
    assert ("mma.sync" in ptx) == (dtype != FP32)
    assert "cp.async.cg" in ptx, "the cache is not loaded ahead, 16 bytes at a time"
