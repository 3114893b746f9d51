"""Denoising movies and volumes with a denoiser of single planes."""
