"""The first ten minutes on a GPU: the tests, the benchmarks and a short tuning. It downloads nothing.

python benchmarks/cuda_first_run.py FOLDER

Each step writes to its own file in the folder as it goes, and is stopped when its share of the time is up.
"""

import argparse
import importlib.util
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import cuda_timing
from cuda_kernels import CASES

ROOT = Path(__file__).resolve().parents[1]
_MOST_WORKERS = 16


class Step(NamedTuple):
    command: list[str]
    seconds: float


def steps(minutes: float) -> dict[str, Step]:
    tests = ["-m", "pytest", "-v", "--tb=short", "-m", "not offline", "--confcutdir=tests/cuda", "tests/cuda"]
    if importlib.util.find_spec("xdist"):  # most of their time goes to compiling, on the CPU
        tests += ["--dist=worksteal", f"--numprocesses={min(os.cpu_count() or 1, _MOST_WORKERS)}"]
    shares = {
        "tests": (tests, 0.3),
        "kernels": (["benchmarks/cuda_kernels.py", *CASES], 0.2),
        "decoding": (["benchmarks/cuda_kernels.py", "decode"], 0.3),
        "tiles": (["benchmarks/cuda_tiles.py"], 0.2),
    }
    return {name: Step([sys.executable, *rest], 60 * minutes * share) for name, (rest, share) in shares.items()}


def run(steps: dict[str, Step], folder: Path) -> bool:
    """Say whether all steps passed. Each also has the time that those before it left over."""
    deadline, verdicts = time.monotonic(), []
    for name, step in steps.items():
        start, deadline = time.monotonic(), deadline + step.seconds
        verdicts.append(_verdict(step.command, folder / f"{name}.txt", max(deadline - start, step.seconds)))
        line = f"{name:<9}{verdicts[-1]} after {time.monotonic() - start:.0f} s"
        print(line, flush=True)
        with (folder / "summary.txt").open("a") as summary:
            print(line, file=summary)
    return set(verdicts) == {"passed"}


def _verdict(command: list[str], file: Path, seconds: float) -> str:
    environment = os.environ | {"PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": "1"}
    with file.open("w") as output:
        # timeout(1) ends a step's workers too, which would otherwise go on using the GPU.
        limit = ["timeout", "--signal=INT", "--kill-after=10", f"{seconds:.1f}"]
        status = subprocess.call([*limit, *command], cwd=ROOT, env=environment, stdout=output, stderr=output)
    return {0: "passed", 124: "stopped", -9: "stopped"}.get(status, "failed")


def main() -> None:
    parser = argparse.ArgumentParser(description="Runs the GPU tests, the benchmarks and a short tuning.")
    parser.add_argument("folder", type=Path, help="a new or empty folder for the results")
    parser.add_argument("--minutes", type=float, default=10, help="the time for all steps together (default: 10)")
    arguments = parser.parse_args()
    if arguments.folder.exists() and (arguments.folder.is_file() or any(arguments.folder.iterdir())):
        parser.error(f"{arguments.folder} is taken. Name a new folder, so that no result is overwritten.")
    if arguments.minutes <= 0:
        parser.error("--minutes must be positive")
    cuda_timing.require_gpu()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    if not run(steps(arguments.minutes), arguments.folder):
        sys.exit(f"Not every step passed. See the files in {arguments.folder}.")


if __name__ == "__main__":
    main()
