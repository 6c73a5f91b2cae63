"""Embedding bags, which take the sum, the mean or the maximum of each bag's rows."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.fx import Node

from pt2e_quant.graph.builder import Builder
from pt2e_quant.graph.nodes import arguments, shape
from pt2e_quant.layers.kind import Table

aten = torch.ops.aten

_MAX = 2  # of the modes


class EmbeddingBag(Table, ops=[aten.embedding_bag, aten._embedding_bag]):
    description = "an embedding bag"

    def with_lookup(self, build: Builder, lookup: Callable[[Node], Node]) -> list[Node]:
        """Run the op itself on a small table: the padding's row, and then one row for each index."""
        given, op = arguments(self.node), self.node.target
        indices, padding = given["indices"], given.get("padding_idx")
        if op is aten._embedding_bag.default and padding == -1:  # its way to say None
            padding = None
        if padding is not None:
            padding, given["padding_idx"] = padding % shape(given["weight"])[0], 0
        flat = build.call(aten.flatten.using_ints, indices)
        rows = build.call(aten.constant_pad_nd.default, flat, [1, 0], padding or 0)
        given |= {"weight": lookup(rows), "indices": build.inline(_numbered, indices, padding)}
        assert callable(op)
        results = build.call(op, *given.values())
        outputs = [build.item(results, index) for index in range(len(self.node.meta["val"]))]
        if given["mode"] == _MAX:  # the last result says which of the table's rows had each maximum
            outputs[-1] = build.inline(lambda rows, found: rows[found].to(found.dtype), rows, outputs[-1])
        return outputs


def _numbered(indices: Tensor, padding: int | None) -> Tensor:
    numbers = torch.arange(1, indices.numel() + 1, dtype=indices.dtype, device=indices.device).view_as(indices)
    return numbers if padding is None else numbers.masked_fill(indices == padding, 0)
