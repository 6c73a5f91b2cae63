"""Compiles what the ops would launch, for a GPU that need not be there."""

import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from pt2e_quant.kernels.cuda import cards

A100 = cards.Card("NVIDIA A100", (8, 0), 108)


class Launch(NamedTuple):
    kernel: Any  # compiled
    grid: tuple[int, ...]
    options: dict[str, Any]


@contextmanager
def compiling_for(card: cards.Card) -> Iterator[list[Launch]]:
    """Turn each launch on CPU tensors into a compilation, with the specializations that Triton makes for them."""
    launches, run = [], triton.JITFunction.run
    driver = SimpleNamespace(
        get_current_device=lambda: card.name,  # Triton caches compiled kernels by device
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", card.capability[0] * 10 + card.capability[1], 32),
    )

    def compile_only(*arguments: Any, **options: Any) -> None:
        launches.append(Launch(run(*arguments, **options | {"warmup": True}), options["grid"], options))

    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(cards, "_describe", return_value=card),
        mock.patch.object(triton.JITFunction, "run", compile_only),
    ):
        yield launches


def dump(kernel: Any, what: str) -> str:
    """Return what cuobjdump prints for an option, such as "--dump-sass"."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "kernel.cubin"
        file.write_bytes(kernel.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, what, file]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
