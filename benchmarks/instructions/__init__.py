"""Counts the CUDA kernels' machine instructions, with no GPU."""
