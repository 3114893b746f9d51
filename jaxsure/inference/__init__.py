"""Applying a denoiser to arrays: normalisation, tiling and multi-frame processing."""
