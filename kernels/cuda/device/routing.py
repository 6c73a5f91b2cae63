"""Finds the rows of a tile, and the expert whose weights they take. A plain layer is one expert that takes all rows."""

import triton
import triton.language as tl

from pt2e_quant.kernels.cuda.device.epilogue import tile_of_program


@triton.jit
def route(experts, order, M, N: tl.constexpr, EXPERTS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    # Returns [1, BLOCK_M] rows, how many of them count, their expert and the tile of outputs. The others repeat a row.
    within = tl.arange(0, BLOCK_M)[None, :]
    if order is None:
        tile_m, tile_n = tile_of_program(M, N, BLOCK_M, BLOCK_N)
        count = tl.minimum(M - tile_m * BLOCK_M, BLOCK_M).to(tl.int32)
        rows = tile_m * BLOCK_M + tl.minimum(within, count - 1)
        expert = 0 if experts is None else tl.load(experts + tile_m)  # then a tile is one row
    else:
        # `order` lists the rows by expert, and `experts` has where each expert's begin. Each may end in a part tile.
        tile_m, tile_n = tile_of_program(M + EXPERTS * BLOCK_M, N, BLOCK_M, BLOCK_N)
        each = tl.arange(0, triton.next_power_of_2(EXPERTS))
        starts, ends = tl.load(experts + each, each < EXPERTS, 0), tl.load(experts + each + 1, each < EXPERTS, 0)
        tiles = tl.cdiv(ends - starts, BLOCK_M)
        tiles_before = tl.cumsum(tiles, 0) - tiles
        is_mine = (tiles_before <= tile_m) & (tile_m < tiles_before + tiles)
        first = tl.sum(tl.where(is_mine, starts + (tile_m - tiles_before) * BLOCK_M, 0))
        count = tl.minimum(tl.sum(tl.where(is_mine, ends, 0)) - first, BLOCK_M).to(tl.int32)
        rows = tl.load(order + first + tl.maximum(tl.minimum(within, count - 1), 0))
        expert = tl.sum(tl.where(is_mine, each, 0))
    return rows, count, expert, tile_n
