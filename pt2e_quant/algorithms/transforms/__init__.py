"""Changes to a graph that leave its float result as it is, such as rescaling channels."""
