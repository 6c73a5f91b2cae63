"""What all recovery methods share: finding their places in a graph, and bringing them the data."""
