from tanhexp_cuda.bench.contenders import Formula  # noqa: F401
