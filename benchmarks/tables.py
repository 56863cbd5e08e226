from benchmarks.support.tables import markdown  # noqa: F401
