"""Sends a model through the pipeline in pieces: a block at a time, or only those submodules that export."""
