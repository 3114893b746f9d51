"""python -m experiments.bundle.teacher --flagfile=F --train=DIR --output=DIR

Trains the white-noise model that estimates the bundled denoiser's scenes. Each clean image gets
noise once, at a random sigma, and training sees only those copies and their sigmas. Writes
teacher.safetensors.
"""

from pathlib import Path

import jax
import numpy as np
from absl import flags
from jaxtyping import PyTree

import jaxsure
from experiments import protocol
from experiments.bundle.pairs import NoisierPatches
from experiments.bundle.training import train_weights
from experiments.runs import launch_experiment, parse_number_list
from jaxsure import compiler
from jaxsure.inference.model import initialize_variables
from jaxsure.program import Report, get_required_path, reject_flags
from jaxsure.program.recipe_flags import define_training_flags, parse_recipe
from jaxsure.training.loop import Trainer
from jaxsure.training.objective import Objective
from jaxsure.training.optimizers import make_optimizer

_HELD_OUT_IMAGES, _HELD_OUT_BATCHES = 8, 48
_HELD_OUT_LEVELS = (25.0, 50.0)


def define_flags(flag_values: flags.FlagValues) -> None:
    flags.DEFINE_string(
        "train", None, "A directory of clean grey images, from 0 to 255.", flag_values=flag_values
    )
    flags.DEFINE_string(
        "output", "runs/bundle", "The directory for results.", flag_values=flag_values
    )
    flags.DEFINE_list(
        "sigmas",
        ["5", "55"],
        "The range from which each image's sigma is drawn uniformly.",
        flag_values=flag_values,
    )
    flags.DEFINE_list(
        "sigma_range",
        ["5", "75"],
        "The range of noise levels to train for.",
        flag_values=flag_values,
    )
    define_training_flags(flag_values)


def run(flag_values: flags.FlagValues) -> Report:
    reject_flags(
        flag_values,
        ("seconds", "optimizer"),
        "does not apply: the teacher trains with Muon for --steps",
    )
    directory, seed = Path(flag_values.output), flag_values.seed
    noisy, sigmas = _make_noisy_copies(flag_values)
    recipe = parse_recipe(flag_values)
    low, high = parse_number_list(flag_values, "sigma_range", float)
    sampling = recipe.patch, recipe.batch, seed
    split = _HELD_OUT_IMAGES
    patches = NoisierPatches(noisy[split:], sigmas[split:], (low, high), *sampling)
    held_out = NoisierPatches(noisy[:split], sigmas[:split], _HELD_OUT_LEVELS, *sampling)
    objective = Objective(recipe.module, jaxsure.MSE(), precision=recipe.precision)
    batches = list(map(held_out.sample_batch, range(_HELD_OUT_BATCHES)))
    variables = initialize_variables(recipe.module, 1, seed)
    compute_loss = compiler.jit(lambda *arguments: objective(*arguments)[0])

    def validate(variables: PyTree) -> float:
        return float(np.mean([compute_loss(variables, jax.random.key(0), x) for x in batches]))

    trainer = Trainer(objective, make_optimizer("muon", flag_values.learning_rate))
    best = train_weights(flag_values, "teacher", trainer, variables, patches.sample_batch, validate)
    model = jaxsure.Model.of(recipe.module, best.variables, sigma=_HELD_OUT_LEVELS[0])
    jaxsure.save_model(model, directory / "teacher.safetensors")
    return {"steps": best.step, "held_out_loss": best.risk}


def _make_noisy_copies(flag_values: flags.FlagValues) -> tuple[list[np.ndarray], list[float]]:
    clean = protocol.load_clean_images(get_required_path(flag_values, "train"))
    rng = np.random.default_rng(flag_values.seed)
    low, high = parse_number_list(flag_values, "sigmas", float)
    sigmas = rng.uniform(low, high, len(clean)).tolist()
    pairs = zip(clean, sigmas, strict=True)
    return [x + sigma * rng.standard_normal(x.shape, np.float32) for x, sigma in pairs], sigmas


if __name__ == "__main__":
    launch_experiment(__doc__, define_flags, run)
