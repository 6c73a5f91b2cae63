"""Sums of outer products. They are symmetric, so only the lower half is computed."""

from torch import Tensor

_BAND = 200


def lower_gram(rows: Tensor) -> Tensor:
    """Return `rows.mT @ rows`, with anything above the diagonal."""
    size = rows.shape[-1]
    gram = rows.new_zeros(*rows.shape[:-2], size, size)
    for start in range(0, size, _BAND):
        end = start + _BAND
        gram[..., start:end, :end] = rows[..., start:end].mT @ rows[..., :end]
    return gram


def mirrored(lower: Tensor) -> Tensor:
    return lower.tril() + lower.tril(-1).mT
