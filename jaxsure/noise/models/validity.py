"""The conditions on a noise estimate under which SURE is valid."""

from jaxsure.noise.models.description import NoiseFit


def explain_invalid_sure(fit: NoiseFit, has_blind_spot: bool = False) -> str:
    """Returns why SURE does not estimate a denoiser's error under `fit`, or "" if it does.

    A denoiser that `has_blind_spot` needs only the variance, whatever the distribution.
    """
    if not fit.noisy_channels:
        return "no noise was found"
    for channel in fit.noisy_channels:
        if channel.rice_sigma:
            return "SURE does not hold once the Rician bias is removed"
        if not (channel.is_given or (channel.is_white and fit.spectrum is None)):
            return "the noise is correlated, and its spectrum is not known closely enough"
        if channel.curve is not None and not channel.is_custom_model:
            return "the noise's level varies in a way that is not known closely enough"
        if not channel.is_confirmed:
            return "these data do not confirm the noise that is assumed for them"
        if not (channel.is_given or channel.is_gaussian or channel.gain or has_blind_spot):
            return "the noise is neither Gaussian nor shot noise"
    return ""
