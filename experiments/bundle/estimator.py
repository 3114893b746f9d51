"""python -m experiments.bundle.estimator --flagfile=F --train=DIR,DIR --teacher=MODEL --output=DIR

Trains the bundled noise estimator on photographs and generated scenes under simulated noise. With
--denoiser, it is trained through that model's error too. A second run resumes. Writes
NAME.safetensors, which belongs in jaxsure/weights as estimator.safetensors.
"""

import functools
from pathlib import Path
from typing import NamedTuple, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from absl import flags
from jaxtyping import PyTree

import jaxsure
from experiments.bundle import scenes, training
from experiments.bundle.estimator_dataset import SIZE_RANGES, DatasetBuilder, Examples, Target
from experiments.bundle.estimator_loss import Denoiser, compute_loss
from experiments.bundle.optimizer import make_stacked_muon
from experiments.runs import launch_experiment
from jaxsure import compiler, devices
from jaxsure.data.noise_properties import NoiseProperty
from jaxsure.io import tensors
from jaxsure.noise.estimation.features import Features
from jaxsure.noise.estimation.network import LOGIT_SCALE, NoisePrediction, predict_noise
from jaxsure.program import Report
from jaxsure.training.loop import Trainer

_HELD_OUT_COUNT = 250
# Wrongly reporting Gaussian noise gives a false error interval, which costs this many times as much
# as withholding one. Scaling a class's cost shifts its optimal logit by the log of the factor.
_FALSE_GAUSSIAN_COST = 3.0
# These layers start at zero, so that the first prediction is the spectrum of the quiet blocks.
_ZERO_INITIALISED = ("spectrum", "curve", "place", "by_knot", "context", "verdict")


class Dataset(NamedTuple):
    """The examples of each size range, and the denoiser that the costs are measured with."""

    groups: list[Examples]
    denoiser: jaxsure.Model | None


class NoiseEstimator(nn.Module):
    @nn.compact
    def __call__(self, features: Features) -> list[NoisePrediction]:
        @functools.cache
        def get_layer(name: str, size: int) -> nn.Dense:
            scale = 1e-4 if name in _ZERO_INITIALISED else 1.0
            initialiser = nn.initializers.variance_scaling(scale, "fan_in", "normal")
            return nn.Dense(size, kernel_init=initialiser, name=name)

        return predict_noise(lambda name, x, size: get_layer(name, size)(x), features)


def define_flags(flag_values: flags.FlagValues) -> None:
    scenes.define_flags(flag_values)
    training.define_flags(flag_values, batch_size=32, learning_rate=0.005)
    flags.DEFINE_string(
        "name", "estimator", "The name of the output file.", flag_values=flag_values
    )
    flags.DEFINE_integer(
        "images",
        40000,
        "The number of images to simulate in each range of sizes.",
        flag_values=flag_values,
    )
    flags.DEFINE_integer(
        "dataset_seed", 0, "Seeds the simulation of those images.", flag_values=flag_values
    )
    flags.DEFINE_float(
        "hard_fraction",
        0,
        "The fraction of them that is drawn from the hard cases.",
        flag_values=flag_values,
    )
    flags.DEFINE_float(
        "clean_weight", 1, "Scales the cost of changing a clean image.", flag_values=flag_values
    )
    flags.DEFINE_string(
        "denoiser",
        None,
        "Measure each decision's cost with this bundled denoiser.",
        flag_values=flag_values,
    )


def run(flag_values: flags.FlagValues) -> Report:
    dataset, held_out = devices.replicate_tree(_build_datasets(flag_values))
    seed, slot_count = flag_values.seed, max(flag_values.batch_size // len(SIZE_RANGES), 1)
    example = jax.tree.map(lambda array: np.float32(array[0]), held_out.groups[0][0])
    variables = jax.device_get(jax.jit(NoiseEstimator().init)(jax.random.key(seed), example))
    if flag_values.start:
        stored = safetensors.numpy.load_file(flag_values.start)
        params = tensors.unflatten_like(variables["params"], stored)
        variables = {"params": jax.tree.map(np.float32, params)}
    loss = functools.partial(_compute_batch_loss, flag_values.clean_weight)
    compute_held_out_loss = compiler.jit(lambda *arguments: loss(*arguments)[0])

    def validate(variables: PyTree) -> float:
        batches = np.arange(len(held_out.groups[0][0].quiet_energies) // slot_count * slot_count)
        batches, variables = batches.reshape(-1, slot_count), jax.device_put(variables)
        return float(
            np.mean([compute_held_out_loss(variables, None, (x, held_out)) for x in batches])
        )

    def draw_indices(step: int) -> np.ndarray:
        return np.random.default_rng([seed, step]).integers(flag_values.images, size=slot_count)

    optimizer = make_stacked_muon(flag_values.learning_rate, flag_values.weight_decay)
    trainer = Trainer(loss, optimizer)
    last = training.train_weights(
        flag_values, flag_values.name, trainer, variables, draw_indices, validate, common=dataset
    )
    weights = tensors.flatten_by_path(training.convert_to_float16(last.variables["params"]))
    if flag_values.denoiser:
        shift = np.log(_FALSE_GAUSSIAN_COST) / LOGIT_SCALE
        weights["verdict/bias"][list(NoiseProperty).index(NoiseProperty.GAUSSIAN)] -= shift
    safetensors.numpy.save_file(
        weights, Path(flag_values.output, f"{flag_values.name}.safetensors")
    )
    return {"steps": last.step, "held_out_loss": last.risk}


def _build_datasets(flag_values: flags.FlagValues) -> list[Dataset]:
    """Returns the training set and the held-out set."""
    originals, teacher = scenes.load_scenes(flag_values), scenes.load_teacher(flag_values)
    groups = map(teacher.estimate_scenes, vars(originals).values())
    estimates = scenes.Scenes(*([item.scene for item in group] for group in groups))
    directory = Path(flag_values.output, "estimator_dataset")
    builder = DatasetBuilder(
        originals, estimates, directory, flag_values.workers, flag_values.hard_fraction
    )
    denoiser = jaxsure.load_model(flag_values.denoiser) if flag_values.denoiser else None
    counts = flag_values.images, min(flag_values.images, _HELD_OUT_COUNT)
    return [
        Dataset(
            [builder.build_examples(count, block_count, seed) for block_count in SIZE_RANGES],
            jax.tree.map(np.float32, denoiser),
        )
        for seed, count in enumerate(counts, 2 * flag_values.dataset_seed)
    ]


def _compute_batch_loss(
    clean_weight: float,
    variables: PyTree,
    key: jax.Array | None,
    batch: tuple[jax.Array, Dataset],
) -> tuple[jax.Array, PyTree]:
    indices, (groups, model) = batch
    denoiser = None
    if model is not None:
        denoiser = cast(Denoiser, functools.partial(model.network.apply, model.variables))

    def compute_example_loss(features: Features, target: Target) -> jax.Array:
        predictions = cast(list[NoisePrediction], NoiseEstimator().apply(variables, features))
        return compute_loss(predictions, features, target, denoiser, clean_weight)

    batches = jax.tree.map(lambda array: array[indices].astype(jnp.float32), groups)
    return jnp.mean(jnp.stack([jax.vmap(compute_example_loss)(*item) for item in batches])), {}


if __name__ == "__main__":
    launch_experiment(__doc__, define_flags, run)
