"""The studies of denoising: an estimator's value, the loss's gradient, and training."""

import dataclasses
import functools
import math
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, PRNGKeyArray

from jaxsure import compiler
from jaxsure.ablation.config import AblationConfig
from jaxsure.ablation.data import AblationData, Image, compute_mean_psnr, crop_to_limit
from jaxsure.ablation.grid import Cell
from jaxsure.ablation.inspection import find_receptive_radius
from jaxsure.ablation.redrawn_noise import RedrawnNoise
from jaxsure.ablation.sweep import Record
from jaxsure.api.training import Snapshot, train
from jaxsure.data.samples import add_noise
from jaxsure.divergence import Estimator, Exact
from jaxsure.errors import JaxsureError
from jaxsure.inference.capabilities import select_estimator
from jaxsure.inference.model import Model
from jaxsure.io.models import load_model, save_model
from jaxsure.losses import MSE, SURE, Loss
from jaxsure.networks import Variables, bind
from jaxsure.training.objective import Objective
from jaxsure.training.patches import Batch
from jaxsure.training.recipe import Recipe


class DenoisingStudies:
    """The studies for one network and one noise level.

    Divergences are per pixel, and losses are in units of the noise variance.

    Args:
      config, data: Those of the ablation.
      recipe: Trains the reference model, on which values and gradients are measured.
      sigma: The level of the noise, which is added to each image once.
      reference_path: Where the reference model is cached.
    """

    def __init__(
        self,
        config: AblationConfig,
        data: AblationData,
        recipe: Recipe,
        sigma: float,
        reference_path: Path,
    ) -> None:
        self._config = config
        self._data = data
        self._recipe = recipe
        self._sigma = sigma
        self._reference_path = reference_path
        self._noisy_test = [add_noise(image, sigma, config.seed) for image in data.test]
        self._get_exact_divergence = functools.cache(self._compute_exact_divergence)

    def measure_value(self, cell: Cell, seed: int) -> Record:
        """Compares the estimate with the exact trace, on the test image that `seed` selects."""
        model = self._reference_model
        y = self._standardize_test_image(seed)[1]
        estimator = cell.recipe.resolve_estimator()
        estimate = _compile_divergence(model.network, estimator, cell.recipe.precision)
        is_deterministic = isinstance(estimator, Exact)
        keys = list(jax.random.split(jax.random.key(seed), self._config.trials))
        if is_deterministic:
            keys = keys[:2]
        estimates, durations = [], []
        for key in keys:
            start_time = time.perf_counter()
            estimates.append(np.asarray(estimate(model.variables, key, y), float))
            durations.append(time.perf_counter() - start_time)
        divergences, margins = np.transpose(estimates)
        errors = divergences - self._get_exact_divergence(seed)
        return {
            "bias": errors.mean(),
            "variance": errors.var(ddof=1),
            "squared_error": np.mean(errors**2),
            "coverage": np.mean(np.abs(errors) <= margins) if np.all(margins > 0) else None,
            "seconds": statistics.median(durations[1:]),  # The first call may compile.
        }

    def measure_gradient(self, cell: Cell, seed: int) -> Record:
        """Compares the loss's gradient with the true error's, over fresh noise and probes.

        The exact trace is no reference here, since its gradient is biased for a ReLU too.
        """
        model, recipe = self._reference_model, cell.recipe
        objective = Objective(
            model.network, cell.loss, recipe.resolve_estimator(), recipe.precision
        )
        compute_gradient = _compile_gradient(objective)
        compute_true_gradient = _compile_gradient(Objective(model.network, MSE()))
        rng = np.random.default_rng(seed)
        clean = self._standardize_test_image(seed)[0][None, : recipe.patch, : recipe.patch]
        errors, probe_variances = [], []
        for trial in range(self._config.trials):
            y = clean + rng.standard_normal(clean.shape, np.float32)
            batch = Batch(y, np.ones_like(y))
            first, second = (
                np.asarray(compute_gradient(model.variables, 2 * trial + index, batch), float)
                for index in range(2)
            )
            true_gradient = compute_true_gradient(model.variables, 0, batch._replace(target=clean))
            errors.append(first - np.asarray(true_gradient))
            probe_variances.append(np.sum((first - second) ** 2) / 2)
        variance = np.var(errors, axis=0, ddof=1).sum()
        squared_mean = np.sum(np.mean(errors, axis=0) ** 2)
        return {
            # Sampling adds variance/trials to the squared mean, so a zero bias can be negative.
            "squared_bias": squared_mean - variance / len(errors),
            "variance": variance,
            "probe_variance": np.mean(probe_variances),
        }

    def measure_training(self, cell: Cell, seed: int, seconds: float | None) -> Record:
        """Returns the test PSNR along a run of `seconds`, or else of the configured steps.

        Times exclude compilation, and the snapshots are scored after the run.
        """
        snapshots: list[Snapshot] = []
        loss = cell.loss if cell.method.noise == "once" else RedrawnNoise(cell.loss)
        failure = None
        try:
            self._train_model(cell.recipe, loss, seed, seconds, snapshots.append)
        except JaxsureError as error:
            if not snapshots:
                raise
            failure = str(error)  # A run that diverges is a result.
        curve = [
            {
                "steps": snapshot.step,
                "seconds": snapshot.seconds - snapshots[0].seconds,
                "psnr": self._score_model(snapshot.model),
            }
            for snapshot in snapshots
        ]
        scored_points = [point for point in curve if math.isfinite(point["psnr"])] or curve[:1]
        return {**scored_points[-1], "failure": failure, "curve": scored_points}

    def _train_model(
        self,
        recipe: Recipe,
        loss: Loss,
        seed: int,
        seconds: float | None = None,
        callback: Callable[[Snapshot], None] | None = None,
    ) -> Model:
        clean = list(self._data.train)
        return train(
            [add_noise(image, self._sigma, self._config.seed) for image in clean],
            self._sigma if loss.uses_level or loss.supervised else None,
            loss=loss,
            seconds=seconds,
            steps=self._config.steps if seconds is None else None,
            seed=seed,
            recipe=recipe,
            axes="YXC",
            clean=clean if loss.supervised else None,
            trust_sigma=loss.uses_level or loss.supervised,
            progress=False,
            callback=callback,
        )

    @functools.cached_property
    def _reference_model(self) -> Model:
        """The network, trained by SURE with its default estimator."""
        if not self._reference_path.exists():
            estimator = select_estimator(self._recipe.network)
            recipe = dataclasses.replace(self._recipe, estimator=estimator, precision="float32")
            save_model(self._train_model(recipe, SURE(), self._config.seed), self._reference_path)
        return load_model(self._reference_path, self._recipe.network)

    def _compute_exact_divergence(self, seed: int) -> float:
        model = self._reference_model
        exact = Exact(find_receptive_radius(model.network, self._data.channel_count))
        y = self._standardize_test_image(seed)[1]
        estimate = _compile_divergence(model.network, exact, "float32")
        divergence = float(estimate(model.variables, jax.random.key(0), y)[0])
        if math.isnan(divergence):
            raise JaxsureError(
                f"{type(model.network).__name__} reaches past radius={exact.radius}; declare its "
                "radius correctly"
            )
        return divergence

    def _standardize_test_image(self, seed: int) -> tuple[Image, Image]:
        """Returns the clean and the noisy crop of the image for `seed`, in units of the noise."""
        index = seed % len(self._data.test)
        mean = self._noisy_test[index].mean()
        clean, noisy = (
            (crop_to_limit(images[index], self._config.crop) - mean) / np.float32(self._sigma)
            for images in (self._data.test, self._noisy_test)
        )
        return clean, noisy

    def _score_model(self, model: Model) -> float:
        """Returns the test PSNR of the network alone, without the safeguards of `denoise`."""
        bare_model = Model.of(model.network, model.variables, model.channels)
        crop = functools.partial(crop_to_limit, size=self._config.crop)
        outputs = [_apply_model(bare_model, crop(y), model.sigma) for y in self._noisy_test]
        return compute_mean_psnr(outputs, list(map(crop, self._data.test)))


_apply_model = jax.jit(Model.__call__)


@functools.lru_cache(maxsize=4)
def _compile_divergence(
    network: nn.Module, estimator: Estimator, precision: str
) -> Callable[[Variables, PRNGKeyArray, Image], Float[Array, " 2"]]:
    def estimate(variables: Variables, key: PRNGKeyArray, y: Array) -> Float[Array, " 2"]:
        divergence = estimator(key, bind(network, variables, precision), y, sigma=1.0)
        return jnp.stack([divergence.value, divergence.margin]) / y.size

    return compiler.jit(estimate)


@functools.lru_cache(maxsize=4)
def _compile_gradient(
    objective: Objective,
) -> Callable[[Variables, int, Batch], Float[Array, " parameters"]]:
    def compute_gradient(variables: Variables, seed: int, batch: Batch) -> Array:
        key = jax.random.key(seed)
        gradient = jax.grad(lambda params: objective(variables | {"params": params}, key, batch)[0])
        return ravel_pytree(gradient(variables["params"]))[0]

    return compiler.jit(compute_gradient)
