"""The timing core of `python -m tanhexp_cuda bench`, `compare`, the self-check and the project's tables."""
