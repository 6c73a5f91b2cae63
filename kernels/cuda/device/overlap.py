"""Programmatic dependent launch: from Hopper on, a kernel may start while the one before it still runs.

A small product takes little longer than its launch and its first loads, so that is time worth hiding. Until
`wait_for_inputs`, a kernel may only prefetch.
"""

import triton
import triton.language as tl


@triton.jit
def prefetch(table, first, last, stride, ROWS: tl.constexpr, BYTES: tl.constexpr):
    # Starts the first BYTES of up to ROWS rows on their way into the L2 cache, whose lines have 128.
    row = tl.minimum(first + tl.arange(0, triton.next_power_of_2(ROWS))[:, None], last - 1).to(tl.int64)
    within = tl.arange(0, triton.next_power_of_2((BYTES + 127) // 128))[None, :] * 128
    lines = (table + row * stride).to(tl.pointer_type(tl.uint8)) + tl.minimum(within, BYTES - 1)
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [lines], tl.int32, False, 1)


@triton.jit
def wait_for_inputs(OVERLAP: tl.constexpr):
    if OVERLAP:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()
