"""Tile sizes by shape. The same shape on the same card always gets the same tiles, and so the same sums."""

from typing import NamedTuple

from pt2e_quant.kernels.cuda.cards import Card
from pt2e_quant.kernels.cuda.packing import FP8_BLOCK, STEP, Line

_MOST_ROWS_TO_SLICE = 16
_MOST_ROWS_TO_SPLIT = 64
_MOST_SPLITS = 16
_FEWEST_WEIGHTS = 2**14  # to a program. With fewer, it would only wait for its first loads.
_BYTES_AHEAD = 2**23  # for a kernel. The next few may be prefetching too, and all of it has to stay in the L2 cache.


class Tiles(NamedTuple):
    rows: int
    outputs: int
    depth: int  # inputs to a step
    warps: int
    stages: int  # steps whose loads are in flight
    splits: int = 1  # programs that share a tile's sum
    slices: int = 1  # warps that share it, each with steps of its own
    ahead: int = 0  # steps of weights to prefetch while the kernel before still runs


def for_low_bit(
    rows: int, outputs: int, inputs: int, line: Line, itemsize: int, light: bool, card: Card
) -> list[Tiles]:
    """Return the table's choice, and then what else is worth timing.

    The largest tiles leave registers only for a `light` epilogue.
    """
    if rows <= _MOST_ROWS_TO_SLICE:
        choices = _sliced_low_bit(rows, outputs, inputs, itemsize, card)
    elif rows <= _MOST_ROWS_TO_SPLIT:
        # Memory is the limit, so sums are split until each multiprocessor has several programs' loads in flight.
        height = _power_of_two(rows, 16, _MOST_ROWS_TO_SPLIT)
        choices = [
            Tiles(
                height, width, STEP, warps, 4, _splits(_ceil(outputs, width), inputs, programs * card.multiprocessors)
            )
            for width, warps in ((64, 4), (128, 8))
            for programs in (4, 2, 1)
        ]
    else:
        # Weights are decoded once for each tile of rows, so tiles are as tall as still fills the card.
        choices = [Tiles(128, 128, STEP, 8, 4), Tiles(128, 64, STEP, 4, 3), Tiles(64, 64, STEP, 4, 4)]
        if card.capability[0] == 9 and itemsize == 2 and light:
            choices.insert(0, Tiles(256, 128, STEP, 8, 3))
        crowded = itemsize == 4 or (line.bits in (6, 7) and card.capability[0] == 8)  # larger tiles would spill
        choices = _filling_first(choices[2:] if crowded else choices, rows, outputs, card)
    fitted = [_fitted_low_bit(t, line, itemsize, card) for t in dict.fromkeys(choices)]
    return _prefetching(fitted, rows, outputs * 16 * line.bits, inputs)


def for_experts(rows: int, experts: int, outputs: int, inputs: int, line: Line, itemsize: int, card: Card) -> Tiles:
    """Rows that seldom share an expert get a tile each, and need no sorting."""
    if rows <= max(experts, _MOST_ROWS_TO_SLICE):
        chosen = _sliced_low_bit(1, rows * outputs, inputs, itemsize, card)[0]
    else:
        chosen = Tiles(_power_of_two(_ceil(rows, experts), 16, 128 if itemsize == 2 else 64), 64, STEP, 4, 3)
    return _fitted_low_bit(chosen, line, itemsize, card)


def for_bytes(rows: int, outputs: int, inputs: int, fp8: bool, light: bool, card: Card) -> list[Tiles]:
    """The same for int8 and fp8 products. fp8 has a second accumulator, and no room for the widest tile."""
    if rows <= _MOST_ROWS_TO_SLICE:
        choices = _sliced(rows, _filling_width(outputs, inputs, 16, card), inputs, 4)
    elif rows <= 64:
        choices = [Tiles(64, 32, FP8_BLOCK, 4, 6), Tiles(64, 64, FP8_BLOCK, 4, 5)]
    else:
        choices = [Tiles(128, 128, FP8_BLOCK, 8, 4), Tiles(64, 128, FP8_BLOCK, 4, 4), Tiles(64, 64, FP8_BLOCK, 4, 4)]
        if card.capability[0] == 9 and light and not fp8:
            choices.insert(0, Tiles(128, 256, FP8_BLOCK, 8, 4))
        choices = _filling_first(choices, rows, outputs, card)
    fitted = [_fitted(t, (t.rows + t.outputs) * (t.depth + 4), card) for t in choices]
    return _prefetching(fitted, rows, outputs * STEP, inputs)


def for_convolution(pixels: int, outputs: int, channels: int, card: Card) -> list[Tiles]:
    """The same for one group of a convolution."""
    width, depth = _power_of_two(outputs, 16, 128), 64 if channels % 16 == 0 else 32
    choices = [Tiles(128, width, depth, 8, 4), Tiles(64, min(width, 64), depth, 4, 4)]
    return _filling_first(choices[1:] if channels % 16 else choices, pixels, outputs, card)


def _sliced_low_bit(rows: int, outputs: int, inputs: int, itemsize: int, card: Card) -> list[Tiles]:
    if itemsize == 4:  # float32 weights may pass through shared memory
        return _sliced(rows, _filling_width(outputs, inputs, 16, card), inputs, 2)[:1]
    if rows <= 4:
        width = _filling_width(outputs, inputs, 32, card)
        is_deep = inputs >= 64 * STEP and outputs < 2 * width * card.multiprocessors  # few tiles, of long sums
        return _sliced(rows, width, inputs, 8 if is_deep else 4)
    # Every tile reads all of the input. In narrow ones, that would be more bytes than the weights are.
    choices = _sliced(rows, 32 if rows <= 8 else 64, inputs, 4)
    return [
        t._replace(splits=_splits(_ceil(outputs, t.outputs), inputs, programs * card.multiprocessors, t.slices))
        for programs in (2, 1)
        for t in choices
    ]


def _sliced(rows: int, width: int, inputs: int, slices: int) -> list[Tiles]:
    height, most = _power_of_two(rows, 1, _MOST_ROWS_TO_SLICE), _power_of_two(_ceil(inputs, STEP), 2, 8)
    other = 2 * width if width < 32 else width // 2
    shapes = dict.fromkeys((w, min(s, most)) for w in (width, other) for s in (slices, 4, 8))
    return [Tiles(height, w, STEP, s, 4, slices=s) for w, s in shapes]


def _filling_width(outputs: int, inputs: int, most: int, card: Card) -> int:
    """Return the widest tile that leaves no multiprocessor without one, if the layer is large enough to share."""
    return _power_of_two(max(outputs // (2 * card.multiprocessors) + 1, _FEWEST_WEIGHTS // (inputs or 1)), 4, most)


def _filling_first(choices: list[Tiles], rows: int, outputs: int, card: Card) -> list[Tiles]:
    """Put first the largest tile that is not mostly empty and gives three multiprocessors in four a program."""
    filling = (
        t
        for t in choices
        if t.rows < 2 * rows and 4 * _ceil(rows, t.rows) * _ceil(outputs, t.outputs) >= 3 * card.multiprocessors
    )
    return list(dict.fromkeys([next(filling, choices[-1]), *choices]))


def _splits(tiles: int, inputs: int, programs: int, slices: int = 1) -> int:
    steps = _ceil(inputs, STEP * slices)
    wanted = max(1, min(programs // tiles, steps * slices // 4, _MOST_SPLITS))  # fewer steps would not pay for a launch
    return _ceil(steps, _ceil(steps, wanted))  # so that none is empty


def _prefetching(choices: list[Tiles], rows: int, step_bytes: int, inputs: int) -> list[Tiles]:
    if rows > _MOST_ROWS_TO_SPLIT:  # memory is not the limit
        return choices
    steps = min(_BYTES_AHEAD // step_bytes, _ceil(inputs, STEP), 64)
    return [t._replace(ahead=_power_of_two(steps // (2 * t.splits) + 1, 1, 64)) for t in choices]


def _fitted_low_bit(tiles: Tiles, line: Line, itemsize: int, card: Card) -> Tiles:
    return _fitted(tiles, tiles.rows * STEP * itemsize + tiles.outputs * (16 * line.bits + line.table_bytes), card)


def _fitted(tiles: Tiles, stage_bytes: int, card: Card) -> Tiles:
    return tiles._replace(stages=max(1, min(tiles.stages, card.shared_bytes // (tiles.slices * stage_bytes))))


def _power_of_two(size: int, least: int, most: int) -> int:
    return min(max(1 << (size - 1).bit_length(), least), most)


def _ceil(size: int, part: int) -> int:
    return -(-size // part)
