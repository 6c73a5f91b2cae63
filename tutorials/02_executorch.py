"""Shipping to ExecuTorch, for phones and small devices."""

import tempfile
from pathlib import Path

import digits
from executorch.runtime import Runtime

import pt2e_quant as pq

# XNNPACK brings its own kernels, so this backend stops at the converted graph.
converted = pq.quantize(digits.trained_model(), digits.EXAMPLE, digits.CALIBRATION, backend="xnnpack")

with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "digits.pte")
    # Ops that XNNPACK does not take run on ExecuTorch's slow portable kernels, so look at what is left outside.
    outside = pq.export_executorch(converted, digits.EXAMPLE, path)
    print(f"{path.stat().st_size:,} bytes. Outside the delegate: {', '.join(outside) or 'nothing'}.")

    # An app loads the file with the same runtime, from C++, Swift or Kotlin.
    program = Runtime.get().load_program(path)
    forward = program.load_method("forward")
    print(f"ExecuTorch: {digits.accuracy(lambda images: forward.execute([images])[0]):.1f}%")
