"""Quantize and dequantize nodes: the ops, how specs are written as them, and how they are read back."""
