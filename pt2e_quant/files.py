"""Writing a file so that it is either whole or untouched."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs

from pt2e_quant.errors import QuantizationError

PathLike = str | os.PathLike[str]


@contextmanager
def writing(path: PathLike, suffix: str = "") -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block succeeds."""
    target = Path(path)
    if target.is_dir() or not target.parent.is_dir():
        raise QuantizationError(f"Cannot write '{target}'. Give the name of a file in a folder that exists.")
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".pt2e_quant-") as folder:
        temporary = Path(folder, f"model{suffix}")
        yield temporary
        temporary.replace(target)


def cache_folder() -> Path:
    """Return where built kernels and tuned tiles are kept."""
    return Path(os.environ.get("PT2E_QUANT_CACHE") or platformdirs.user_cache_dir("pt2e_quant"))


def existing(path: PathLike) -> Path:
    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no file '{path}'.")
    return Path(path)
