"""Inverse problems: operators, solvers and sensor calibration."""
