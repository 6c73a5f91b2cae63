"""Measures speed, accuracy, size and memory of a quantized model beside those of the installed peers."""

import importlib
import json
import logging
import multiprocessing
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import click
import peers
import psutil
import results
import torch
import torch.nn.functional as F

from pt2e_quant.base import files
from pt2e_quant.base.torch_internals import pytree
from pt2e_quant.cli.data import Data
from pt2e_quant.cli.models import Model, open_model
from pt2e_quant.flow.batches import Call
from pt2e_quant.kernels.x86 import instruction_set
from pt2e_quant.reporting.stopwatch import latencies

EXISTING = click.Path(exists=True, path_type=Path)
NEW_FILE = click.Path(dir_okay=False, path_type=Path)


def read(model: Model, path: Path, samples: int, batch: int) -> list[peers.Inputs]:
    """Some peers take only fixed shapes, so text is padded or cut to the length of the model's example."""
    lengths = [example.shape[-1] for _, example in model.inputs]
    each = [
        [F.pad(x, (0, length - x.shape[-1])) for x, length in zip(call.args, lengths, strict=True)]
        for call in Data(path, samples).batches_for(model)
    ]
    starts = range(0, len(each) - batch + 1, batch)
    return [tuple(map(torch.cat, zip(*each[start : start + batch], strict=True))) for start in starts]


def first_output(run: Any, batches: list[peers.Inputs]) -> torch.Tensor:
    return torch.cat([pytree.tree_leaves(run(*inputs))[0].clone() for inputs in batches])


@torch.no_grad()
def megabytes_to_run(name: str, path: Path, inputs: peers.Inputs, threads: int) -> float:
    """Return what loading and running add to the memory of a new process that has imported the library."""
    set_up(threads)
    for module in peers.PEERS[name].needs:
        importlib.import_module(module)
    before = psutil.Process().memory_info().rss
    run = peers.PEERS[name].load(path)
    run(*inputs)
    return (psutil.Process().memory_info().rss - before) / 1e6


def measure(task: peers.Task, evaluation: list[peers.Inputs], names: list[str], memory: bool, folder: Path) -> Any:
    exact, runners, measured = first_output(task.program.module(), evaluation), {}, {}
    for index, name in enumerate(names):
        peer, start = peers.PEERS[name], time.perf_counter()
        try:
            peer.write(task, path := folder / f"{index}{peer.suffix}")
            (run := peer.load(path))(*evaluation[0])
        except Exception as error:
            if name == peers.OURS:
                raise
            click.echo(f"{name} fails: {type(error).__name__}: {str(error)[:200]!r}", err=True)
            continue
        runners[name], seconds, output = run, time.perf_counter() - start, first_output(run, evaluation)
        measured[name] = {
            "sqnr": min(float(20 * (exact.norm() / (output - exact).norm()).log10()), results.EXACT),
            "same_top1": float((output.argmax(-1) == exact.argmax(-1)).float().mean()),
            "file_megabytes": path.stat().st_size / 1e6,
            "build_seconds": seconds,
        }
        if memory:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                job = process.submit(megabytes_to_run, name, path, evaluation[0], torch.get_num_threads())
                measured[name]["memory_megabytes"] = job.result()
    milliseconds = latencies(runners, Call.of(evaluation[0]), seconds=0.6)
    return {name: {"milliseconds": milliseconds[name], **figures} for name, figures in measured.items()}


def set_up(threads: int) -> None:
    torch.set_num_threads(threads)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)


@click.command(
    help=f"{__doc__}\n\nMODEL and the data are as pt2e-quant takes them. The exit status is 1 on a regression."
)
@click.argument("model")
@click.option("--calibration", type=EXISTING, required=True)
@click.option("--evaluation", type=EXISTING, required=True)
@click.option("--config", default="w8a8", show_default=True)
@click.option("--algorithms")
@click.option("--samples", type=click.IntRange(1), default=100, show_default=True, help="Of each kind of data.")
@click.option("--batch", type=click.IntRange(1), default=1, show_default=True)
@click.option("--threads", type=click.IntRange(1), default=torch.get_num_threads(), show_default=True)
@click.option("--only", type=click.Choice(list(peers.PEERS)), multiple=True, help="A peer. Repeat it for more.")
@click.option("--memory/--no-memory", default=True, help="Memory is measured in a new process for each peer.")
@click.option("--title", help="Names the model in the results.  [default: MODEL]")
@click.option("--json", "json_path", type=NEW_FILE, help="Adds the results to this file.")
@click.option("--chart", type=NEW_FILE, help="Draws all the results of that file, as .svg or .png.")
@click.option("--against", type=EXISTING, help="An earlier JSON file, to look for regressions.")
@torch.no_grad()
def main(model: str, config: str, algorithms: str | None, threads: int, batch: int, **given: Any) -> None:
    set_up(threads)
    json_path, title = given["json_path"], given["title"] or model
    earlier, kept = (results.load(path) if path and path.exists() else {} for path in (given["against"], json_path))
    if given["against"] and title not in earlier:
        raise click.UsageError(
            f"{given['against']} has no results for {title!r}. Pass one of {list(earlier)} as --title."
        )
    opened = open_model(model)
    calibration, evaluation = (
        read(opened, given[kind], given["samples"], batch) for kind in ("calibration", "evaluation")
    )
    if not (calibration and evaluation):
        raise click.UsageError(f"The data has fewer than {batch} samples. Lower --batch.")
    task = peers.Task(opened.fixed_to(calibration[0]), calibration, config, algorithms)
    names = [name for name in peers.installed() if name in (peers.OURS, *(given["only"] or peers.PEERS))]
    with tempfile.TemporaryDirectory() as folder:
        measured = measure(task, evaluation, names, given["memory"], Path(folder))
    setting = {"config": config, "algorithms": algorithms, "threads": threads, "batch": batch}
    kept[title] = setting | {"instruction_set": instruction_set(), "peers": measured}
    click.echo(results.table(measured))
    if json_path:
        with files.writing(json_path) as temporary:
            temporary.write_text(json.dumps({"version": results.VERSION, "models": kept}, indent=1) + "\n")
    if given["chart"]:
        results.draw(kept, given["chart"])
    if earlier:
        found = results.regressions(earlier[title]["peers"], measured)
        click.echo("\n".join(found) or "No regressions.")
        sys.exit(bool(found))


if __name__ == "__main__":
    main()
