"""Gives compiled code the tiles that suit each number of rows, so that one graph serves prefill and decoding.

Compiled code cannot choose between kernels. But it computes each grid from the sizes at hand, and skips an empty
one. So an op launches a kernel for each band of sizes, and all but one of them get no rows.
"""

from typing import Any, NamedTuple

import torch

from pt2e_quant.base.torch_internals import size_range

# The most rows of each band, and those that its tiles are chosen for.
_BANDS = ((1, 1), (16, 16), (128, 64), (None, 2048))


class Band(NamedTuple):
    rows: Any  # 0 if they are another band's
    most: Any  # for the size of a workspace
    typical: int


def bands_of(rows: Any) -> list[Band]:
    if isinstance(rows, int):
        return [Band(rows, rows, rows)] if rows else []
    example, least, most = size_range(rows)
    bands, beyond_last, bottom = [], 1, 0
    for top, typical in _BANDS:
        if top is None or top >= least:
            # The outer bands are open, since torch may take for granted that a size is at least 2.
            is_last = top is None or (most is not None and most <= top)
            beyond = 0 if is_last else torch.sym_min(1, torch.sym_max(0, rows - top))
            suited = example if bottom < example <= (top or example) else min(typical, most or typical)
            bands.append(Band(rows * (beyond_last - beyond), rows if is_last else top, suited))
            if is_last:
                break
            beyond_last = beyond
        bottom = top or 0
    return bands
