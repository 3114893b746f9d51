"""Solvers that recover an image from its measurements, with any denoiser."""
