"""Qualification of a GPU or TPU: numerical checks, warm timings and a comparison with PyTorch."""
