"""The command line. Each command's module has `define_flags` and `run`, which calls one job."""
