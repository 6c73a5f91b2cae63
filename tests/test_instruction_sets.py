"""Runs the kernel tests on the ISAs that this process does not use. Those that the CPU lacks are emulated."""

import functools
import os
import platform
import subprocess
from pathlib import Path

import pytest

from pt2e_quant.base.compilers import compiler
from pt2e_quant.kernels.x86 import instruction_set
from support import run_python

ISAS = ["portable", "avx2", "avx_vnni", "avx512", "avx512_vnni"] if platform.machine() == "x86_64" else ["portable"]
NEEDS = {"avx_vnni": {"avx_vnni"}, "avx512": {"avx512bw", "avx512dq", "avx512vl"}, "avx512_vnni": {"avx512_vnni"}}
TESTS = [Path(__file__).with_name(name) for name in ("test_kernels.py", "test_image_kernels.py")]
RUN = """
import sys, pytest, warnings
from pt2e_quant.kernels.x86 import instruction_set
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    assert instruction_set() == sys.argv[1]
assert any("portable kernels" in str(warning.message) for warning in caught) == (sys.argv[1] == "portable")
sys.exit(pytest.main(["-q", "-x", "-p", "no:cacheprovider", "--hypothesis-profile=again", *sys.argv[2:]]))
"""
# A process chooses its ISA once, so each fault gets a fork.
WITH_FAULTY_TILES = """
import os, sys, torch
from pt2e_quant.kernels.x86 import instruction_set, packing
from pt2e_quant.kernels.x86.ops import NO_EPILOGUE, x86
for fault in sys.argv[1:]:
    if not os.fork():
        os.environ["PT2E_QUANT_EMULATED_FAULT"] = fault
        os.dup2(1, 2)
        layer = (*packing.pack(torch.ones(64, 256, dtype=torch.int8)), torch.ones(64), torch.zeros(64), 256, 64)
        sums = x86.int8_linear(torch.ones(64, 256, dtype=torch.uint8), 0, *layer, *NO_EPILOGUE)
        print(fault, instruction_set(), sums.unique().tolist(), flush=True)
        os._exit(0)
    assert os.wait()[1] == 0
"""


@functools.cache
def has_simde():
    return not subprocess.run(
        [*compiler(), "-E", "-xc++", "-"], input=b"#include <simde/x86/avx512.h>", capture_output=True
    ).returncode


def emulating():
    if instruction_set() == "portable" or not has_simde():
        pytest.skip("emulation needs AVX2 and SIMDe (libsimde-dev)")
    return {"PT2E_QUANT_CXXFLAGS": "-DPQ_EMULATE"}


@pytest.mark.parametrize("isa", ISAS)
def test_isa(isa):
    if isa == instruction_set():
        pytest.skip("test_kernels.py runs on this one")
    environment = os.environ | {"PT2E_QUANT_ISA": isa}
    if isa not in ("portable", "avx2") and not NEEDS[isa] <= set(Path("/proc/cpuinfo").read_text().split()):
        environment |= emulating()
    run_python(RUN, isa, *TESTS, env=environment)


def test_amx():
    """Its other kernels are those of avx512_vnni."""
    environment = os.environ | {"PT2E_QUANT_ISA": "amx"} | ({} if instruction_set() == "amx" else emulating())
    files = [Path(__file__).with_name(name) for name in ("amx_kernel_tests.py", "test_kernels.py")]
    run_python(RUN, "amx", *files, "-k", "amx_kernel_tests or attention or 16_bit_codes or lut4", env=environment)


def test_tiles_that_are_refused_or_wrong_give_way_to_vnni():
    wrong = ["tdpbusd", "tdpbssd", "tdpbsud", "tdpbuud"]
    environment = os.environ | {"PT2E_QUANT_ISA": "amx"} | emulating()
    lines = run_python(WITH_FAULTY_TILES, "none", "permission", *wrong, env=environment).stdout.splitlines()
    assert lines[:2] == ["none amx [256.0]", "permission avx512_vnni [256.0]"]
    assert lines[3::2] == [f"{fault} avx512_vnni [256.0]" for fault in wrong]
    assert all("so it is using VNNI" in line for line in lines[2::2])


@pytest.mark.slow
def test_under_the_address_and_undefined_behaviour_sanitizers():
    def library(name):
        return subprocess.check_output([*compiler(), f"-print-file-name={name}"], text=True).strip()

    if not Path(library("libasan.so")).is_file():
        pytest.skip("the compiler has no libasan")
    environment = os.environ | {
        "PT2E_QUANT_CXXFLAGS": "-O0 -fsanitize=address,undefined -fno-sanitize-recover=all",
        "LD_PRELOAD": f"{library('libasan.so')} {library('libstdc++.so')}",  # the second lets it see exceptions
        "ASAN_OPTIONS": "detect_leaks=0",
    }
    run_python(RUN, instruction_set(), *TESTS, env=environment)
