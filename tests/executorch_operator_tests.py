"""Runs ExecuTorch's own quantized XNNPACK operator tests with our prepare and convert in the place of torchao's.

They take too long for CI. Usage: python tests/executorch_operator_tests.py [pytest's arguments]
"""

import sys
from pathlib import Path

import pytest
from executorch.backends.test.harness.stages import quantize as stage
from executorch.backends.xnnpack.test.ops import test_add

import pt2e_quant as pq

if __name__ == "__main__":
    stage.prepare_pt2e, stage.convert_pt2e = pq.prepare_pt2e, pq.convert_pt2e
    stage.prepare_qat_pt2e = pq.prepare_qat_pt2e
    folder = Path(test_add.__file__).parent
    options = [
        "-k",
        "qs8 or qd8",
        "-p",
        "no:cacheprovider",
        "--import-mode=importlib",
        "--continue-on-collection-errors",
    ]
    sys.exit(pytest.main([str(folder), *options, *sys.argv[1:]]))
