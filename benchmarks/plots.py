from benchmarks.support.plots import save  # noqa: F401
