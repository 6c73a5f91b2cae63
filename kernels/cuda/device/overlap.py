"""Programmatic dependent launch: from Hopper on, a kernel may start while the one before it still runs.

A small product takes little longer than its launch and its first loads, so that is time worth hiding. Until
`wait_for_inputs`, a kernel may only prefetch.
"""

import triton
import triton.language as tl


@triton.jit
def prefetch(pointers, OVERLAP: tl.constexpr):
    # Starts each pointer's 128 bytes on their way into the L2 cache.
    if OVERLAP:
        tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [pointers], tl.int32, False, 1)


@triton.jit
def wait_for_inputs(OVERLAP: tl.constexpr):
    if OVERLAP:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()
