"""Where a lowered model spends its time."""

import math
from dataclasses import dataclass

from torch.fx import GraphModule

from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.flow.batches import Batch, Call, flattener
from pt2e_quant.flow.lower import backends_of
from pt2e_quant.graph.modules import editable_copy
from pt2e_quant.graph.nodes import layer_name, notes, op_name
from pt2e_quant.graph.state import TIMERS
from pt2e_quant.layers import multiply_adds
from pt2e_quant.layers.records import LOWERED
from pt2e_quant.reporting.stopwatch import Stopwatch
from pt2e_quant.reporting.table import render_columns


@dataclass(frozen=True)
class Timing:
    name: str
    op: str
    milliseconds: float
    multiply_adds: int

    @property
    def gmacs(self) -> float:
        """Billions of multiply-adds a second."""
        return self.multiply_adds / self.milliseconds / 1e6


@dataclass(frozen=True, repr=False)
class Profile:
    """Prints as a table, with the slowest op first."""

    timings: tuple[Timing, ...]  # in the order of the graph
    ceiling: float  # GMAC/s of the backend's multiply on registers alone, or nan if it cannot say

    @property
    def milliseconds(self) -> float:
        return sum(timing.milliseconds for timing in self.timings)

    def __repr__(self) -> str:
        columns = {
            "layer": lambda t: t.name,
            "op": lambda t: t.op,
            "ms": lambda t: f"{t.milliseconds:.3f}",
            "of time": lambda t: f"{t.milliseconds / self.milliseconds:.1%}",
            "GMAC/s": lambda t: f"{t.gmacs:.0f}" if t.multiply_adds else "",
        }
        total = f"{self.milliseconds:.2f} ms in all."
        if not math.isnan(self.ceiling):
            columns["of ceiling"] = lambda t: f"{t.gmacs / self.ceiling:.0%}" if t.multiply_adds else ""
            total += f" The byte multiply's ceiling is {self.ceiling:.0f} GMAC/s."
        slowest_first = sorted(self.timings, key=lambda timing: -timing.milliseconds)
        return f"{render_columns(slowest_first, columns, numeric=list(columns)[2:])}\n\n{total}"


def profile(lowered: GraphModule, example_args: Batch, *, runs: int = 20) -> Profile:
    """Time each op that a call of a lowered model runs, as the median of whole runs.

    Multiply-adds are counted at the sizes that the model was exported with.
    """
    if LOWERED not in getattr(lowered, "meta", ()) or runs < 1:
        raise QuantizationError("profile takes the result of lower or quantize, and at least one run.")
    model, call = editable_copy(lowered), Call.of(example_args)
    work = {node: notes(node).get("multiply_adds") or multiply_adds(node) for node in model.graph.nodes}
    backends = backends_of(model)
    timer = next((TIMERS[each.namespace] for each in backends if each.namespace in TIMERS), None)
    taken = timer(model, call.on(flattener(model)), runs) if timer else None
    if taken is None:
        stopwatch = Stopwatch(model, call, runs)
        taken = [(node, op_name(node), each) for node, each in stopwatch.seconds.items() if node.graph is model.graph]
    timings = (Timing(layer_name(node), op, 1e3 * seconds, work.get(node, 0)) for node, op, seconds in taken)
    return Profile(tuple(timings), next((each.ceiling() for each in backends if each.ceiling), math.nan))
