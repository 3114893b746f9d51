"""Experiments and benchmarks. Run one from the checkout as `python -m experiments.NAME`."""
