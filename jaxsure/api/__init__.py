"""The Python API: one function and one configuration for each task."""
