"""Finding, building and loading the binary that holds the kernels."""
