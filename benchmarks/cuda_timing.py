"""Times GPU work under a CUDA graph, with none of its operands in the cache."""

import statistics
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Limits(NamedTuple):
    bytes_per_second: float
    half_operations_per_second: float  # dense. int8 and fp8 have twice as many.


# Makers' figures, by a part of the card's name. The first that matches counts.
LIMITS = {
    "H100 PCIe": Limits(2.0e12, 756e12),
    "H100 NVL": Limits(3.9e12, 835e12),
    "H100": Limits(3.35e12, 989e12),
    "H200 NVL": Limits(4.8e12, 835e12),
    "H200": Limits(4.8e12, 989e12),
    "A100-SXM4-80GB": Limits(2.039e12, 312e12),
    "A100 80GB": Limits(1.935e12, 312e12),
    "A100": Limits(1.555e12, 312e12),
}
_COLD_BYTES = 2**28  # several times any card's L2 cache
_MOST_COPIES = 256
_REPLAYS = 9


def limits_of(name: str) -> Limits | None:
    return next((limits for part, limits in LIMITS.items() if part in name), None)


def require_gpu() -> None:
    if not torch.cuda.is_available():
        sys.exit("This needs an NVIDIA GPU, and torch finds none.")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}. The targets are for an H100.")


def compiled(function: Any) -> Any:
    return torch.compile(function, fullgraph=True, dynamic=False)


def seconds(function: Callable[..., Any], arguments: Sequence[Any]) -> float:
    """Return the median time of a call. Calls go through copies of the arguments, which evict each other."""
    size = sum(each.nbytes for each in arguments if isinstance(each, Tensor))
    copies = [
        [each.clone() if isinstance(each, Tensor) else each for each in arguments]
        for _ in range(min(max(_COLD_BYTES // size + 1, 4), _MOST_COPIES))
    ]

    def all_calls() -> None:
        for copy in copies:
            function(*copy)

    return seconds_in_graph(all_calls) / len(copies)


def seconds_in_graph(work: Callable[[], Any]) -> float:
    # Compiling and cuBLAS's first call cannot be captured, so the work first runs on the stream that will capture it.
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        work()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        work()
    return seconds_of_replay(graph.replay)


def seconds_of_replay(replay: Callable[[], Any]) -> float:
    times = []
    for _ in range(_REPLAYS):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        replay()  # keeps the GPU busy while the timed replay is launched
        start.record()
        replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1000)
    return statistics.median(times)


def share(seconds: float, moved: int, operations: float, limits: Limits | None) -> str:
    if limits is None:
        return f"{moved / seconds / 1e9:6.0f} GB/s"
    shares = {"memory": moved / limits.bytes_per_second, "tensor cores": operations / limits.half_operations_per_second}
    bound = max(shares, key=shares.__getitem__)
    return f"{shares[bound] / seconds:4.0%} of {bound:<12}"


def beside(name: str, theirs: float, ours: float, target: float | None) -> str:
    verdict = "" if target is None else f" ({'meets' if theirs / ours >= target else 'MISSES'} {target}x)"
    return f" | {name} {theirs * 1e6:.1f} us, {theirs / ours:.2f}x{verdict}"
