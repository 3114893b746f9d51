"""Detecting fill values and outliers before the noise is estimated."""
