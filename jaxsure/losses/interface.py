"""The contract for a loss."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from jaxsure.divergence import Estimator, MonteCarlo
from jaxsure.reconstruction.operators import Operator
from jaxsure.reconstruction.operators.gram import Gram


class Example(NamedTuple):
    """One training example. In training, images are in units of their RMS noise level.

    Attributes:
      noisy: An (H, W, C) patch, or for a loss on measurements, an image's (m,) measurements.
      noise: The noise in it. None for measurements whose noise is unknown.
      estimator: The run's estimator of the divergence.
      mask: 1 on the elements that count, and 0 on padding and on held-out elements.
      clean: The clean image, for a `supervised` loss only.
      original: For a loss that `takes_added_noise`, the patch before more noise was added to it,
        if any was. `noise` is then the noise in this one.
      operator, gram: For a loss on measurements, A and AAᵀ.
      groups: For a loss that `remeasures`, an (m,) label below m. Measurements with one label may
        be left out only together, and those labelled −1 never.
    """

    noisy: Float[Array, "*shape"]
    noise: Any  # A `Noise`, which is None only for losses on measurements.
    estimator: Estimator = MonteCarlo()
    mask: Any = 1.0  # An array shaped like `noisy`, or a scalar.
    clean: Float[Array, "..."] | None = None
    original: Float[Array, "*shape"] | None = None
    operator: Operator | None = None
    gram: Gram | None = None
    groups: Int[Array, " measurements"] | None = None


class Loss:
    """The contract for a training loss.

    A subclass implements `__call__`. Instances are hashable. For every loss, training returns the
    weights with the lowest SURE on held-out pixels, or the lowest error if it is supervised.
    `jaxsure.testing.check_loss` tests one.

    Attributes:
      supervised: Whether it needs `example.clean`.
      uses_estimator: Whether it uses `example.estimator`, which must then suit the network.
      uses_level: Whether it relies on the noise's level. Training then stops if held-out SURE
        shows that level to be too high.
      takes_added_noise: Whether it stays correct if training adds noise to its input, to reach
        other levels or to delay overfitting.
      on_measurements: Whether, in training a solver, `fn` is the whole reconstruction from
        measurements. Otherwise it is the denoiser of one iteration.
      remeasures: Whether that reconstruction is `fn(y, mask)`, from any measurements of which it
        uses those that the mask marks. It is then ADMM's, and suits any sensor. The same key must
        lead to the same calls.
    """

    supervised: ClassVar[bool] = False
    uses_estimator: ClassVar[bool] = True
    uses_level: ClassVar[bool] = True
    takes_added_noise: ClassVar[bool] = False
    on_measurements: ClassVar[bool] = False
    remeasures: ClassVar[bool] = False

    def init(self) -> PyTree:
        """Returns the initial state: a tree of arrays, or None. Checkpoints store it."""
        return None

    def __call__(
        self, key: PRNGKeyArray, fn: Callable[..., Array], example: Example, state: PyTree
    ) -> tuple[Float[Array, "..."], PyTree]:
        """Computes the loss of `fn` on one example, and the next state.

        Returns:
          The loss at each element of `example.noisy`, which training averages over `example.mask`;
          or a scalar, to which the loss should apply the mask itself. Then the next state,
          which training averages over the batch.
        """
        raise NotImplementedError
