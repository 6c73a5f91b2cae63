"""One layer's weights, and the error that their rounding causes."""
