"""Shipping with AOTInductor, and running the package from Python and from C++."""

import subprocess
import tempfile
from pathlib import Path

import digits
import torch

import pt2e_quant as pq

# A model accepts only the shapes that it was exported for. Both steps have to know which may vary.
shapes = ({0: torch.export.Dim("batch", max=256)},)
fast = pq.quantize(digits.trained_model(), digits.EXAMPLE, digits.CALIBRATION, dynamic_shapes=shapes)

with tempfile.TemporaryDirectory() as folder:
    package, program = Path(folder, "digits.pt2"), Path(folder, "run_package")
    # The kernels are linked into the package, so running it needs no compiler.
    pq.export_aoti(fast, digits.EXAMPLE, package, dynamic_shapes=shapes)
    run = pq.load_aoti(package)
    print(f"package: {digits.accuracy(run):.1f}%")

    # A C++ program needs only torch's libraries. This one feeds the package an input of ones.
    root, source = Path(torch.__file__).parent, Path(__file__).with_name("run_package.cpp")
    linking = [f"-L{root}/lib", f"-Wl,-rpath,{root}/lib,--no-as-needed", "-ltorch", "-ltorch_cpu", "-lc10"]
    subprocess.run(["c++", "-std=c++20", source, f"-I{root}/include", *linking, "-o", program], check=True)
    printed = subprocess.check_output([program, package, "1", "1", "8", "8"], env={})
    print("C++   ", *(f"{float(logit):.2f}" for logit in printed.split()))
    print("Python", *(f"{logit:.2f}" for logit in run(torch.ones(1, 1, 8, 8))[0]))
