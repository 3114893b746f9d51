"""The properties by which an image's noise can be simpler than the general model."""

import enum


class NoiseProperty(enum.Flag):
    """Labels that the simulator produces and the noise estimator predicts.

    The order of the members is that of the classifier's outputs in `estimator.safetensors`.
    """

    NOISY = enum.auto()  # The image contains noise.
    WHITE = enum.auto()  # Pixels and channels are independent.
    CONSTANT = enum.auto()  # The variance does not depend on brightness.
    LINEAR = enum.auto()  # The variance is linear in brightness, as for shot noise.
    UNIFORM = enum.auto()  # The variance does not depend on position.
    GAUSSIAN = enum.auto()  # The distribution is Gaussian.
    COLOUR = enum.auto()  # Three channels show one scene, in comparable units.
    MOSAIC = enum.auto()  # The pixels lie behind a Bayer colour filter array.
