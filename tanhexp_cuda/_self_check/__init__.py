"""The checks behind `python -m tanhexp_cuda`. Only public functions are called, as a user calls them."""
