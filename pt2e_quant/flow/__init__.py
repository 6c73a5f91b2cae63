"""The steps from a model to a lowered graph: trace, annotate, plan, prepare, convert and lower."""
