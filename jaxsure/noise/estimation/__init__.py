"""Estimating noise from the noisy data."""
