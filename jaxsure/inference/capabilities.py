"""What a network or a model can do. Code outside this package asks here, and not for its kind."""

import flax.linen as nn
import numpy as np

from jaxsure.divergence import ClosedForm, Estimator, Exact, Hutchinson, MonteCarlo
from jaxsure.errors import JaxsureError
from jaxsure.inference.model import Model
from jaxsure.inference.traits import DenoiserTraits
from jaxsure.networks import get_network_traits
from jaxsure.noise.models.description import NoiseFit
from jaxsure.noise.models.validity import explain_invalid_sure

# The largest correlation accepted at an offset that a model was not trained for. Above it, most of
# the noise remains in the output.
_MAX_IGNORED_CORRELATION = 0.35


def supports_any_noise(network: nn.Module | None) -> bool:
    """Returns whether `network` takes a description of the noise, and so is not tied to one."""
    return get_network_traits(network).informed


def reads_neighbouring_frames(network: nn.Module | None) -> bool:
    """Returns whether `network` takes the previous and the next frame as inputs."""
    return "context" in get_network_traits(network).inputs


def can_learn_from_neighbouring_frames(network: nn.Module | None) -> bool:
    """Returns whether `configure_for_noise` can make `network` read neighbouring frames."""
    return get_network_traits(network).hollow


def resists_overfitting(network: nn.Module | None) -> bool:
    """Returns whether `network` cannot copy a pixel's noise, and so can train for many steps."""
    return get_network_traits(network).hollow


def has_closed_form_divergence(network: nn.Module | None) -> bool:
    return get_network_traits(network).hollow


def supports_joint_channels(network: nn.Module | None) -> bool:
    """Returns whether one channel of the output can depend on the other channels."""
    return not get_network_traits(network).hollow


def accepts_any_channel_count(network: nn.Module | None) -> bool:
    """Returns whether the weights of `network` are independent of the number of channels."""
    traits = get_network_traits(network)
    return traits.hollow or traits.informed


def will_assume_white_noise(network: nn.Module | None, has_structured_noise: bool) -> bool:
    """Returns `Model.white` for `network` once it is trained from random weights.

    Args:
      network: The network to train.
      has_structured_noise: Whether the training noise is more than one level per channel.
    """
    traits = get_network_traits(network)
    return not traits.hollow and (traits.informed or not has_structured_noise)


def configure_for_noise(
    network: nn.Module,
    correlation_radii: tuple[int, int],
    use_neighbouring_frames: bool,
    has_variance_map: bool,
) -> nn.Module:
    """Returns `network` with any noise-dependent hyperparameters set for the training data."""
    configure = getattr(network, "for_noise", None)
    if configure is None:
        return network
    return configure(correlation_radii, use_neighbouring_frames, has_variance_map)


def select_estimator(network: nn.Module | None, estimator: Estimator | None = None) -> Estimator:
    """Returns `estimator` if it is valid for `network`; by default, the cheapest that trains it.

    Raises:
      JaxsureError: If `estimator` is known to give a wrong value for `network`.
    """
    traits = get_network_traits(network)
    if estimator is None:
        if traits.hollow:
            return ClosedForm()
        return Hutchinson() if traits.smooth else MonteCarlo()
    estimator.check(network)
    # With the radius, the same trace does not take a jvp for every pixel.
    return Exact(traits.radius) if estimator == Exact() else estimator


def select_validation_estimator(network: nn.Module | None) -> Estimator:
    """Returns an estimator that is unbiased for `network`: unlike a difference, a jvp is."""
    return ClosedForm() if has_closed_form_divergence(network) else Hutchinson()


def can_train_with(network: nn.Module | None, estimator: Estimator) -> bool:
    """Returns False for a jvp on a non-smooth network, where the gradient misses the kinks."""
    return estimator.sees_kinks or get_network_traits(network).smooth is not False


def supports_noise(model: Model, non_white_reason: str) -> bool:
    """Returns whether SURE can adapt `model` to noise that is not white for this reason, if any."""
    return not (non_white_reason and model.traits.is_white_only)


def require_white_noise_model(denoiser: object) -> None:
    """Raises JaxsureError for a model that cannot remove a solver's white noise."""
    if isinstance(denoiser, Model) and not denoiser.white:
        raise JaxsureError("the model was trained on detector noise, and a solver's is white")


def check_channel_mode(model: Model, mode: str) -> None:
    """Raises JaxsureError for a mode of `CHANNEL_MODES` that the architecture cannot honour."""
    traits = model.traits
    if mode == "separate" and traits.channel_count > 1:
        raise JaxsureError(
            f"channels=separate conflicts with the model, which takes {traits.channel_count} "
            "channels jointly; train one with channels=separate"
        )
    takes_rgb = traits.is_noise_conditioned or traits.is_white_only or traits.channel_count == 3
    if mode == "rgb" and not takes_rgb:
        raise JaxsureError(
            "channels=rgb conflicts with the model, which takes one channel at a time"
        )


def check_noise_supported(model: Model, fit: NoiseFit) -> None:
    """Raises JaxsureError if `model` needs a variance map, or cannot remove this correlation."""
    if model.traits.is_noise_conditioned:
        return
    has_variance_map = all(channel.has_variance_map for channel in fit.noisy_channels)
    if getattr(model.network, "variance_map", False) and not has_variance_map:
        raise JaxsureError("the model was trained with a variance map; give it the map again")
    training_radii = (0, 0) if model.white or not model.noise else model.noise.reach
    row_radius, column_radius = model.traits.blind_spot_radii or training_radii
    for channel in fit.noisy_channels:
        shape = channel.correlation.shape
        row_offsets, column_offsets = np.abs(np.indices(shape).T - np.array(shape) // 2).T
        is_ignored = (row_offsets > row_radius) | (column_offsets > column_radius)
        if channel.correlation[is_ignored].max(initial=0) > _MAX_IGNORED_CORRELATION:
            raise JaxsureError(
                f"the noise is {channel.describe()}, and the model was not trained for such "
                "correlation; train a model on these data, or pass trust_sigma to apply this one"
            )


def explain_missing_prediction(fit: NoiseFit, denoiser: Model | DenoiserTraits) -> str:
    """Returns why SURE does not give the error of `denoiser` under this noise, or "" if it does."""
    traits = denoiser.traits if isinstance(denoiser, Model) else denoiser
    if fit.departure and traits.is_white_only:
        return f"the model is for white Gaussian noise, and this is not: {fit.departure}"
    return explain_invalid_sure(fit, traits.has_blind_spot)


def is_sure_exact_for_shot_noise(traits: DenoiserTraits) -> bool:
    """Returns whether SURE has no second-order error under Poisson noise."""
    return traits.has_blind_spot
