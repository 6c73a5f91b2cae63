"""These tests also run alone, with --confcutdir=tests/cuda, so they rely on nothing in the conftest above."""

import pytest
import torch


@pytest.fixture(autouse=True)
def _seeded_inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield
