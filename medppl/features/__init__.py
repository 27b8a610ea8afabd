"""From rows to the coordinates that the weights act on: columns, kernels and the graph."""
