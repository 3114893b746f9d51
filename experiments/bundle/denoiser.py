"""python -m experiments.bundle.denoiser --flagfile=F --train=DIR,DIR --teacher=MODEL --output=DIR

Trains the bundled denoiser. Each image gets weak noise once. Half of a batch is that copy under
more white noise, drawn on the device. The other half is the teacher's estimate from that copy under
simulated noise. A second run resumes. Writes NAME.safetensors, which belongs in jaxsure/weights.
"""

import contextlib
import functools
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from absl import flags
from jaxtyping import PyTree

import jaxsure
from experiments.bundle import scenes, training
from experiments.bundle.examples import Example, simulate_example
from experiments.bundle.optimizer import make_stacked_muon
from experiments.bundle.pool import Pool, PoolWriter, sample_pool
from experiments.bundle.white_examples import Canvas, build_canvas, sample_white_example
from experiments.runs import launch_experiment
from jaxsure import compiler, devices
from jaxsure.data.colour import convert_to_opponent
from jaxsure.inference.model import initialize_variables
from jaxsure.networks import bind
from jaxsure.networks.informed import InformedUNet
from jaxsure.program import Report
from jaxsure.training.loop import Trainer

# Stored in the model file, from 0 to 255.
_NOMINAL_SIGMA = 25.0
# Added to a patch's error, as a fraction of its input's. Without it, flat patches would dominate.
_ERROR_FLOOR = 0.02
# The weight of a change in a patch's mean. The squared error alone hardly penalises a bias of a few
# hundredths of sigma, which is a tenth of the flux at a tenth of a photon.
_FLUX_WEIGHT = 20.0


class Dataset(NamedTuple):
    """The sources of examples, in device memory."""

    canvas: Canvas
    pool: Pool[Example]


def define_flags(flag_values: flags.FlagValues) -> None:
    scenes.define_flags(flag_values)
    training.define_flags(flag_values, batch_size=8, learning_rate=0.004)
    flags.DEFINE_string("name", "denoiser", "The name of the output file.", flag_values=flag_values)
    flags.DEFINE_integer("width", 64, "The network's width.", flag_values=flag_values)
    flags.DEFINE_integer("depth", 2, "The network's depth.", flag_values=flag_values)
    flags.DEFINE_integer(
        "patch_size", 128, "The side length of an example.", flag_values=flag_values
    )
    flags.DEFINE_integer(
        "textures", 1200, "The number of frame-filling scenes to generate.", flag_values=flag_values
    )
    flags.DEFINE_integer(
        "pool_size",
        4096,
        "The number of simulated examples in device memory.",
        flag_values=flag_values,
    )
    flags.DEFINE_integer(
        "validation_batches",
        16,
        "The number of batches in the held-out loss.",
        flag_values=flag_values,
    )
    flags.DEFINE_enum(
        "precision",
        "float32",
        ("float32", "bfloat16"),
        "The precision of the convolutions.",
        flag_values=flag_values,
    )


def run(flag_values: flags.FlagValues) -> Report:
    network, size = InformedUNet(flag_values.width, flag_values.depth), flag_values.patch_size
    estimated_scenes, canvas = _prepare_scenes(flag_values)
    simulate = functools.partial(simulate_example, estimated_scenes, size)
    pair_count = max(flag_values.batch_size // 2, 1)
    loss = functools.partial(_compute_loss, network, flag_values.precision)
    trainer = Trainer(loss, make_stacked_muon(flag_values.learning_rate, flag_values.weight_decay))
    if flag_values.start:
        variables = jax.tree.map(np.float32, jaxsure.load_model(flag_values.start).variables)
    else:
        variables = jax.device_get(initialize_variables(network, 1, flag_values.seed))

    with contextlib.closing(PoolWriter(simulate, flag_values.workers, pair_count)) as writer:
        canvas = devices.replicate_tree(canvas)
        held_out_count = flag_values.validation_batches * pair_count
        held_out = Dataset(canvas, writer.create_pool(held_out_count, held_out_count))
        compute_loss = compiler.jit(lambda *arguments: loss(*arguments)[0])
        slots = np.array(devices.get_local_batch_indices("batch_size / 2", pair_count))

        def validate(variables: PyTree) -> float:
            variables = jax.device_put(variables)
            keys = map(jax.random.key, range(flag_values.validation_batches))
            return float(np.mean([compute_loss(variables, key, (slots, held_out)) for key in keys]))

        last = training.train_weights(
            flag_values,
            flag_values.name,
            trainer,
            variables,
            lambda step: slots,
            validate,
            common=Dataset(canvas, writer.create_pool(flag_values.pool_size, held_out_count)),
            update_common=lambda data: Dataset(
                canvas, writer.update_pool(data.pool, trainer.steps_per_dispatch)
            ),
        )
    weights = training.convert_to_float16(last.variables)
    model = jaxsure.Model.of(network, weights, sigma=_NOMINAL_SIGMA)
    jaxsure.save_model(model, Path(flag_values.output, f"{flag_values.name}.safetensors"))
    return {"steps": last.step, "held_out_loss": last.risk}


def _prepare_scenes(flag_values: flags.FlagValues) -> tuple[scenes.Scenes, Canvas]:
    """Returns the teacher's estimates of all scenes, and the photographs' noisy copies."""
    originals = scenes.load_scenes(flag_values, flag_values.textures)
    groups = list(map(scenes.load_teacher(flag_values).estimate_scenes, vars(originals).values()))
    estimated_scenes = scenes.Scenes(*([estimate.scene for estimate in group] for group in groups))
    return estimated_scenes, build_canvas(groups[0], flag_values.patch_size)


def _sample_pair(key: jax.Array, data: Dataset) -> tuple[Example, jax.Array]:
    """Returns a white-noise and a simulated example, randomly oriented, and their loss targets."""
    keys, size = jax.random.split(key, 3), data.pool.examples.noisy.shape[1]
    simulated = sample_pool(keys[0], data.pool)
    pairs = sample_white_example(keys[1], data.canvas, size), (simulated, simulated.target)
    example, target = jax.tree.map(lambda *arrays: jnp.stack(arrays), *pairs)
    flip_rows, flip_columns, transpose = jax.random.bernoulli(keys[2], shape=(3,))

    def orient_images(images: jax.Array) -> jax.Array:
        images = jnp.where(flip_rows, images[:, ::-1], images)
        images = jnp.where(flip_columns, images[:, :, ::-1], images)
        return jnp.where(transpose, images.swapaxes(1, 2), images)

    spectrum = jnp.where(transpose, example.spectrum.mT, example.spectrum)
    noisy, estimate, factor, target = map(orient_images, (*example[:3], target))
    return Example(noisy, estimate, factor, example.curve, spectrum, example.flux_weight), target


def _compute_loss(
    network: InformedUNet,
    precision: str,
    variables: PyTree,
    key: jax.Array,
    batch: tuple[jax.Array, Dataset],
) -> tuple[jax.Array, PyTree]:
    """Returns the mean over patches of the log of the error, relative to the input's.

    The value uses the teacher's estimates. The gradient uses the unbiased but noisy targets, and
    the estimates only set each patch's weight.
    """
    slots, data = batch
    pairs = jax.vmap(lambda slot: _sample_pair(jax.random.fold_in(key, slot), data))(slots)
    example, target = jax.tree.map(lambda array: jax.lax.collapse(array, 0, 2), pairs)
    factor = jnp.broadcast_to(example.spatial_factor, target.shape)
    inputs = {"curve": example.curve, "place": factor, "spectrum": example.spectrum}
    output = bind(network, variables, precision, **inputs)(example.noisy)

    def compute_mse(first: jax.Array, second: jax.Array) -> jax.Array:
        return jnp.mean((first - second) ** 2, (1, 2, 3))

    shift = convert_to_opponent(jnp.mean(output - example.noisy, (1, 2))) ** 2
    shift = jnp.mean(shift / (1 + example.spectrum[..., 0, 0]), axis=1)
    penalty = _FLUX_WEIGHT * example.flux_weight * shift
    input_error = compute_mse(example.noisy, example.target) + 0.05
    error = compute_mse(output, example.target) + penalty + _ERROR_FLOOR * input_error
    error = jax.lax.stop_gradient(error)
    surrogate = (compute_mse(output, target) + penalty) / error
    losses = jnp.log(error / input_error) + surrogate - jax.lax.stop_gradient(surrogate)
    return jnp.mean(losses), {}


if __name__ == "__main__":
    launch_experiment(__doc__, define_flags, run)
