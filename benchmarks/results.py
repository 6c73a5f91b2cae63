"""Reads, prints, compares and draws what compare.py measures."""

import json
import statistics
from pathlib import Path
from typing import Any

import click
from peers import FLOAT, OURS, PEERS

from pt2e_quant.base import files
from pt2e_quant.reporting.table import render_columns

VERSION = 1
EXACT = 99.0  # dB
_TOLERATED = 1.1  # a ratio of times, or of sizes
_TOLERATED_DECIBELS = 0.5

Measured = dict[str, dict[str, float]]  # by peer, then by figure


def load(path: Path) -> dict[str, Any]:
    try:
        held = json.loads(path.read_bytes())
        if held["version"] <= VERSION:
            return held["models"]
    except (ValueError, KeyError, TypeError):
        pass
    raise click.UsageError(f"{path} is not a file that this version of compare.py wrote. Name another.")


def table(measured: Measured) -> str:
    formats = {
        "milliseconds": "{:.2f}",
        "sqnr": "{:.1f}",
        "same_top1": "{:.1%}",
        "file_megabytes": "{:.1f}",
        "memory_megabytes": "{:.0f}",
        "build_seconds": "{:.0f}",
    }
    numbers = {
        figure.replace("_", " "): lambda name, figure=figure: formats[figure].format(measured[name][figure])
        for figure in formats
        if figure in measured[OURS]
    }
    return render_columns(list(measured), {"": str, **numbers}, numeric=numbers)


def regressions(before: Measured, now: Measured) -> list[str]:
    """Times are compared relative to the peers of both runs, since machines and their load differ."""
    found = []
    growth = {figure: now[OURS][figure] / before[OURS][figure] for figure in ("milliseconds", "file_megabytes")}
    if shared := (before.keys() & now.keys()) - {OURS}:
        growth["milliseconds"] /= statistics.geometric_mean(
            now[n]["milliseconds"] / before[n]["milliseconds"] for n in shared
        )
    if all(run[OURS].get("memory_megabytes", 0) > 10 for run in (before, now)):  # less is mostly noise
        growth["memory_megabytes"] = now[OURS]["memory_megabytes"] / before[OURS]["memory_megabytes"]
    found += [f"Regression: {figure} grew {ratio:.2f} times." for figure, ratio in growth.items() if ratio > _TOLERATED]
    if (loss := before[OURS]["sqnr"] - now[OURS]["sqnr"]) > _TOLERATED_DECIBELS:
        found.append(f"Regression: sqnr fell by {loss:.1f} dB.")
    return found


def draw(models: dict[str, Any], path: Path) -> None:
    """Plot accuracy against speed, with a panel for each model."""
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(max(2.6 * len(models), 6), 3.6), layout="constrained")
    markers, legend = dict(zip(PEERS, "*.^vDsPo", strict=True)), {}
    for axes, (title, run) in zip(figure.subplots(1, len(models), squeeze=False)[0], models.items(), strict=True):
        for name, each in run["peers"].items():
            if name != FLOAT:
                style = {"color": "#c2410c", "s": 220} if name == OURS else {"color": "#64748b", "s": 36}
                legend[name] = axes.scatter(1e3 / each["milliseconds"], each["sqnr"], marker=markers[name], **style)
        axes.set_title(f"{title}, {run['config']}", fontsize=10, parse_math=False)
        axes.margins(0.12)
        axes.set(xlabel="batches a second", xlim=(0, None))
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("SQNR of the outputs (dB)")
    figure.legend(
        legend.values(),
        legend,
        loc="outside lower center",
        ncols=4,
        frameon=False,
        fontsize=8,
        markerscale=0.8,
    )
    with (
        files.writing(path, path.suffix) as temporary,
        matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}),
    ):
        figure.savefig(temporary, metadata={"Date": None} if path.suffix == ".svg" else None)
