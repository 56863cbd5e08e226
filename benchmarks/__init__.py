"""Timings and training runs. Run each as `python -m benchmarks.NAME` from the repository root."""
