"""The `pt2e-quant` command."""
