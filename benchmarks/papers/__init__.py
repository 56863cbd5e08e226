"""The experiments of two papers on activation functions. docs/papers.md has the results."""
