"""Submodules that compute with graphs, inside a model whose own code goes on running."""
