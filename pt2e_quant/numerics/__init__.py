"""Formats, blocks, scales, rounding and bit packing. Nothing here knows of graphs."""
