"""Turns the cells of a grid into the tasks of a sweep."""

import functools
import itertools
from collections.abc import Sequence

from jaxsure.ablation.config import AblationConfig
from jaxsure.ablation.data import AblationData
from jaxsure.ablation.denoising_studies import DenoisingStudies
from jaxsure.ablation.grid import Cell
from jaxsure.ablation.inspection import hash_custom_code
from jaxsure.ablation.labels import format_condition, format_method
from jaxsure.ablation.ldamp_study import measure_ldamp
from jaxsure.ablation.sweep import Record, Sweep, Task
from jaxsure.io.checkpoints import compute_fingerprint, encode_setting
from jaxsure.losses import GSURE, MSE
from jaxsure.training.budget import SecondsFromFirstStep
from jaxsure.training.objective import Objective

_TRAINING_OPTIONS = ("seed", "steps", "batch_size", "patch_size", "optimizer", "learning_rate")
_STUDY_OPTIONS = {
    "value": ("crop", "trials"),
    "gradient": ("crop", "trials"),
    "training": ("crop", "points"),
    "ldamp": ("crop", "operator", "layers", "solver"),
}
# The time budget if the baseline failed before its first validation.
_MIN_SECONDS = 1e-3


class TaskFactory:
    """Creates a task for each cell, seed and kind of budget."""

    def __init__(self, config: AblationConfig, data: AblationData, sweep: Sweep) -> None:
        self._config = config
        self._data = data
        self._sweep = sweep
        self._data_digest = compute_fingerprint([len(data.train), data.train, data.test])
        self._studies: dict[object, DenoisingStudies] = {}

    def create_tasks(self, cells: Sequence[Cell]) -> list[Task]:
        """Returns the tasks in an order that lets consecutive ones share compiled programs.

        Unless `seconds` is set, a time budget is the time that the group's baseline took for its
        steps with the same seed. Such a run is on the baseline's shard, and so on its machine.
        """
        tasks: list[Task] = []
        baseline_indices: dict[object, int] = {}
        for cell, seed in itertools.product(cells, self._config.seeds):
            trains = cell.study in ("training", "ldamp")
            settings = {
                "study": cell.study,
                **cell.condition._asdict(),
                **cell.method._asdict(),
                "budget": "steps" if trains else None,
                "seed": seed,
                "inputs": self._describe_inputs(cell),
            }
            label = (
                f"{cell.study}; {format_condition(cell.condition)}; "
                f"{format_method(cell.method)}; seed {seed}"
            )
            baseline = baseline_indices.setdefault((cell.study, cell.condition, seed), len(tasks))
            tasks.append(Task(settings, functools.partial(self._run_cell, cell, seed), label))
            if trains and self._config.seconds != 0:
                time_limit = self._config.seconds or tasks[baseline].settings
                tasks.append(
                    Task(
                        settings | {"budget": "time", "time_limit": time_limit},
                        functools.partial(self._run_timed_cell, cell, seed, time_limit),
                        f"{label}; equal time",
                        after=None if self._config.seconds else baseline,
                    )
                )
        return tasks

    def _describe_inputs(self, cell: Cell) -> Record:
        """Returns what a run depends on, apart from the columns of the results."""
        recipe = cell.recipe
        # The hash traces a denoising loss, which a custom loss on measurements need not be.
        is_traceable = not cell.loss.on_measurements or isinstance(cell.loss, GSURE)
        loss = cell.loss if is_traceable else MSE()
        objective = Objective(recipe.module, loss, recipe.resolve_estimator())
        return {
            **self._describe_training(cell),
            **{name: getattr(self._config, name) for name in _STUDY_OPTIONS[cell.study]},
            "components": encode_setting([cell.loss, recipe.estimator]),
            "code": hash_custom_code(objective, self._data.channel_count),
        }

    def _describe_training(self, cell: Cell) -> Record:
        network = cell.recipe.module
        return {
            "data": self._data_digest,
            "sigma": cell.condition.sigma,
            "network": encode_setting(network),
            "network_code": hash_custom_code(Objective(network, MSE()), self._data.channel_count),
            **{name: encode_setting(getattr(self._config, name)) for name in _TRAINING_OPTIONS},
        }

    def _run_timed_cell(self, cell: Cell, seed: int, time_limit: float | Record) -> Record:
        """`time_limit` is in seconds, or is the settings of the run whose time to match."""
        if isinstance(time_limit, dict):
            seconds = max(self._sweep.load_record(time_limit)["seconds"], _MIN_SECONDS)
        else:
            seconds = time_limit
        return self._run_cell(cell, seed, SecondsFromFirstStep(seconds))

    def _run_cell(self, cell: Cell, seed: int, seconds: float | None = None) -> Record:
        if cell.study == "ldamp":
            return measure_ldamp(self._config, self._data, cell, seed, seconds)
        if cell.condition not in self._studies:
            reference_path = self._sweep.get_run_path(self._describe_training(cell), ".safetensors")
            self._studies[cell.condition] = DenoisingStudies(
                self._config, self._data, cell.recipe, cell.condition.sigma, reference_path
            )
        studies = self._studies[cell.condition]
        if cell.study == "value":
            return studies.measure_value(cell, seed)
        if cell.study == "gradient":
            return studies.measure_gradient(cell, seed)
        return studies.measure_training(cell, seed, seconds)
