"""Kernels of the fused engine: integer arithmetic that is written once, with CPU and GPU loops around it."""
