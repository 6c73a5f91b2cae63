"""Generating with a graph: causal attention as one op, the KV cache that takes its place, and fused steps."""
