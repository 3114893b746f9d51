"""Ablations: grids of estimators, losses and networks, with their tables and figures."""
