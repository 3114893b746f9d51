"""Noise distributions, and the description of estimated noise."""
