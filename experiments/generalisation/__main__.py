"""python -m experiments.generalisation [--draws=N] [--seed=S] [--side=PIXELS] [--output=DIR]

Denoises N synthetic images with no settings. Their scenes and noise come from generators that the
bundled weights were not trained on. Each output is compared with its input, and with the Gaussian
filter whose width is best for the truth. Writes by_scene.md, by_noise.md, worst.md and worst.png.
"""

from pathlib import Path

import numpy as np
import pandas as pd
import tqdm
from absl import flags

import jaxsure
from experiments import protocol
from experiments.generalisation.draws import MAX_LOSS_DB, generate_draw, score_output
from experiments.runs import launch_experiment
from jaxsure.program import Report

_WORST_DRAW_COUNT = 10
_COLUMN_TITLES = {
    "input_rmse": "Input RMSE",
    "gain_db": "Gain, dB",
    "lead_db": "Lead over the filter, dB",
}


def define_flags(flag_values: flags.FlagValues) -> None:
    flags.DEFINE_integer(
        "draws", 320, "The number of images.", lower_bound=1, flag_values=flag_values
    )
    flags.DEFINE_integer(
        "side", 128, "Their side length in pixels.", lower_bound=32, flag_values=flag_values
    )
    flags.DEFINE_string(
        "output", "runs/generalisation", "The directory for results.", flag_values=flag_values
    )


def run(flag_values: flags.FlagValues) -> Report:
    rows = []
    for index in tqdm.trange(flag_values.draws, disable=None):
        draw = generate_draw(flag_values.seed, index, flag_values.side)
        score = score_output(draw, jaxsure.denoise(draw.noisy))
        rows.append({"draw": index, "scene": draw.scene, "noise": draw.noise} | score._asdict())
    scores = pd.DataFrame(rows)
    for column in ("scene", "noise"):
        protocol.publish_table(
            _summarise_scores(scores, column), Path(flag_values.output, f"by_{column}.md")
        )
    worst = _select_worst_draws(scores)
    protocol.publish_table(
        worst.rename(columns=_COLUMN_TITLES), Path(flag_values.output, "worst.md")
    )
    panel_rows = [_build_panels(flag_values.seed, index, flag_values.side) for index in worst.draw]
    protocol.save_image_grid(panel_rows, Path(flag_values.output, "worst.png"))
    return {
        "min_gain_db": float(scores.gain_db.min()),
        "win_fraction": float((scores.lead_db > 0).mean()),
        "runs": rows,
    }


def _summarise_scores(scores: pd.DataFrame, column: str) -> pd.DataFrame:
    return pd.DataFrame(
        {
            column.capitalize(): name,
            "Draws": len(group),
            "Mean gain, dB": group.gain_db.mean(),
            "Worst gain, dB": group.gain_db.min(),
            f"Worse by over {MAX_LOSS_DB:g} dB": int((group.gain_db < -MAX_LOSS_DB).sum()),
            "Mean lead, dB": group.lead_db.mean(),
            "Beats the filter, %": 100 * (group.lead_db > 0).mean(),
        }
        for name, group in [*scores.groupby(column), ("All", scores)]
    )


def _select_worst_draws(scores: pd.DataFrame) -> pd.DataFrame:
    """Draws that lose more than MAX_LOSS_DB come first, then those furthest behind the filter."""
    ranked = scores.assign(within_limit=scores.gain_db >= -MAX_LOSS_DB)
    ranked = ranked.sort_values(["within_limit", "lead_db"])
    return ranked.drop(columns="within_limit").head(_WORST_DRAW_COUNT)


def _build_panels(seed: int, index: int, size: int) -> dict[str, np.ndarray]:
    draw = generate_draw(seed, index, size)
    output = jaxsure.denoise(draw.noisy)
    panels = protocol.label_with_psnr(
        {f"{draw.noise} noise": draw.noisy, "jaxsure": output}, draw.clean
    )
    return panels | {f"Draw {index}\n{draw.scene}": draw.clean}


if __name__ == "__main__":
    launch_experiment(__doc__, define_flags, run)
