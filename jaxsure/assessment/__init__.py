"""Predicted error of a denoised image, and verification of the removed residual."""
