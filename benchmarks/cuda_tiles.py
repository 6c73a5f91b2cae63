"""Times the table's tiles beside their alternatives, at Llama-8B's shapes, and keeps the winners for autotuning.

python benchmarks/cuda_tiles.py [int4] [int8] [fp8] [nvfp4] [mxfp4]
"""

from collections.abc import Iterator
from typing import Any
from unittest import mock

import cuda_kernels
import cuda_timing
import torch
from cuda_decoder import Shape
from triton.runtime.errors import OutOfResources

from pt2e_quant.kernels.cuda import tuning
from pt2e_quant.kernels.cuda.tiles import Tiles


def tuning_lines(kind: str, shape: Shape, device: torch.device) -> Iterator[str]:
    for name, case, _ in cuda_kernels.cases(kind, shape, device):
        with mock.patch.object(tuning, "choose", side_effect=lambda choices, *_, **__: choices[0]) as choose:
            case.ours.function(*case.ours.arguments)
        choices, _, problem = choose.call_args.args
        seconds = {tiles: _seconds_with(tiles, case.ours) for tiles in choices}
        best, table = min(choices, key=seconds.__getitem__), seconds[choices[0]]
        tuning.keep(best, choices, problem)
        yield f"{name} {table * 1e6:9.1f} us by the table, {table / seconds[best]:.2f}x as fast with {best}"


def _seconds_with(tiles: Tiles, call: Any) -> float:
    """Autotuning's own timer waits for each launch, and so misses what overlapping them gains."""
    with mock.patch.object(tuning, "choose", return_value=tiles):
        try:
            return cuda_timing.seconds(*call)
        except OutOfResources:
            return float("inf")


@torch.no_grad()
def main() -> None:
    known, default = list(cuda_kernels.CASES), ["int4", "int8", "fp8"]
    for kind in cuda_kernels.chosen_kinds("Times the alternatives to the table's tiles.", known, default):
        for line in tuning_lines(kind, Shape(), torch.device("cuda")):
            print(line, flush=True)
    print("To use the winners, set PT2E_QUANT_AUTOTUNE=1.")


if __name__ == "__main__":
    main()
