"""Run a function of tensors as a CUDA graph, after verifying that the graph is equivalent to it."""
