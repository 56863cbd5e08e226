"""What the commands share: networks, tables and plots. The timing itself is in `tanhexp_cuda.bench`."""
