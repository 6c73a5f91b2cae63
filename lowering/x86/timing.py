"""Times each step of a recording, where views and constants cost nothing, and results lie in the arena."""

import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node

from pt2e_quant.graph.guard import GUARD
from pt2e_quant.graph.nodes import op_name
from pt2e_quant.kernels.x86.tape import Tape, new_memory
from pt2e_quant.lowering.x86.float_ops import lower_float_ops
from pt2e_quant.lowering.x86.recorder import has_no_state, is_plain, record


def time_steps(model: GraphModule, inputs: Sequence[Any], runs: int) -> list[tuple[Node, str, float]] | None:
    """Return the node, the op and the median seconds of each, unless the model runs op by op. It is edited."""
    tensors = [each for each in inputs if isinstance(each, Tensor)]
    if not has_no_state(model) or not all(map(is_plain, tensors)):
        return None
    getattr(model, GUARD)(*inputs)
    lower_float_ops(model, inputs)
    recorded, clock = record(model, inputs), list[float]()
    if len(recorded.rest) > 1:
        return None
    tape = Tape(recorded.recording, after_step=lambda: clock.append(time.perf_counter()))
    arena, laps = new_memory(tape.arena_bytes), []
    for _ in range(runs + 1):
        clock[:] = [time.perf_counter()]
        if tape(tensors, arena) is None:
            return None
        laps.append([end - start for start, end in pairwise(clock)])
    seconds: dict[tuple[Node, str], float] = defaultdict(float)
    for node, step, *taken in zip(recorded.origins, recorded.recording.steps, *laps[1:], strict=True):
        seconds[node, op_name(node) if step.op else "int8_cat"] += statistics.median(taken)  # that kernel copies
    return [(node, op, total) for (node, op), total in seconds.items()]
