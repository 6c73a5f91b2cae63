"""Embeddings."""

import torch

from pt2e_quant.layers.kind import Table


class Embedding(Table, ops=[torch.ops.aten.embedding]):
    description = "an embedding"
