"""Blind denoising of scenes and noise from generators that share no code with the training."""
