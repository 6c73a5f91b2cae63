"""Optional autotuning. With PT2E_QUANT_AUTOTUNE=1, a shape's tiles are timed once, and the winner is kept on disk."""

import hashlib
import json
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import triton
import triton.testing
from triton.runtime.errors import OutOfResources

from pt2e_quant.base import files
from pt2e_quant.kernels.cuda.tiles import Tiles

_winners: dict[str, Tiles] = {}


def choose(choices: list[Tiles], run: Callable[[Tiles], None], problem: tuple[object, ...], *, traced: bool) -> Tiles:
    """Return the tiles to run. Nothing can be timed while it is traced or captured, but an earlier winner is used."""
    if os.environ.get("PT2E_QUANT_AUTOTUNE") != "1" or len(choices) == 1:
        return choices[0]
    key = _key(choices, problem)
    if key not in _winners:
        if (winner := _read(_file(key), choices)) is None:
            if traced or (torch.cuda.is_available() and torch.cuda.is_current_stream_capturing()):
                return choices[0]
            keep(winner := min(choices, key=lambda tiles: milliseconds(partial(run, tiles))), choices, problem)
        _winners[key] = winner
    return _winners[key]


def keep(winner: Tiles, choices: list[Tiles], problem: tuple[object, ...]) -> None:
    file = _file(_key(choices, problem))
    file.parent.mkdir(parents=True, exist_ok=True)
    with files.writing(file, ".json") as temporary:
        temporary.write_text(json.dumps(winner))


def milliseconds(run: Callable[[], None]) -> float:
    try:
        return float(triton.testing.do_bench(run, return_mode="median"))
    except OutOfResources:
        return float("inf")


def _key(choices: list[Tiles], problem: tuple[object, ...]) -> str:
    return repr((triton.__version__, problem, sorted(choices)))


def _file(key: str) -> Path:
    return files.cache_folder() / "cuda_tiles" / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"


def _read(file: Path, choices: list[Tiles]) -> Tiles | None:
    try:
        stored = json.loads(file.read_text())
    except (OSError, ValueError):
        return None
    return next((tiles for tiles in choices if list(tiles) == stored), None)
