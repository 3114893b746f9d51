"""python -m experiments.calibration --data=DIR [--skip_corrections=all] --output=DIR

Reconstructs miscalibrated measurements with default options. --data contains one .npz file per
case, named after its sensor (blur_*, ct_* or mri_*), with the measurements, `truth`, and optionally
`psf`, the scored `mask` and the `max_rmse` to beat. Writes calibration.md and calibration.png.
"""

import functools
from pathlib import Path

import numpy as np
import pandas as pd
from absl import flags

import jaxsure
from experiments import protocol
from experiments.runs import launch_experiment
from jaxsure.errors import JaxsureError
from jaxsure.program import Report, get_required_path

MEASUREMENT_KEYS = {"blur": "blurred", "ct": "sinogram", "mri": "kspace"}


def define_flags(flag_values: flags.FlagValues) -> None:
    define_string = functools.partial(flags.DEFINE_string, flag_values=flag_values)
    define_string("data", None, "The directory of cases.")
    define_string("pattern", "*", "Runs the cases whose names match this glob.")
    define_string("skip_corrections", None, "As for jaxsure reconstruct.")
    define_string("output", "runs/calibration", "The output directory.")


def run(flag_values: flags.FlagValues) -> Report:
    rows, truths, results = [], {}, {}
    for path in sorted(get_required_path(flag_values, "data").glob(f"{flag_values.pattern}.npz")):
        sensor = path.stem.partition("_")[0]
        if sensor not in MEASUREMENT_KEYS:
            continue
        arrays = dict(np.load(path))
        options = {"psf": arrays["psf"]} if sensor == "blur" else {}
        result = jaxsure.reconstruct(
            arrays[MEASUREMENT_KEYS[sensor]],
            sensor=sensor,
            seed=flag_values.seed,
            skip_corrections=flag_values.skip_corrections,
            **options,
        )
        errors = (result.images - arrays["truth"])[arrays.get("mask", ...)]
        rmse, max_rmse = float(np.mean(errors**2) ** 0.5), float(arrays.get("max_rmse", np.nan))
        rows.append(
            {
                "case": path.stem,
                "RMSE": f"{rmse:.4g}",
                "to beat": "" if np.isnan(max_rmse) else f"{max_rmse:.4g}",
                "beaten": "" if np.isnan(max_rmse) else str(rmse < max_rmse).lower(),
                "minimum": f"{result.images.min():.3g}",
                "corrections": ", ".join(correction.name for correction in result.corrections[0]),
            }
        )
        scale = protocol.PEAK / arrays["truth"].max()
        truths[path.stem] = scale * arrays["truth"]
        results[f"RMSE {rmse:.4g}"] = scale * result.images
    if not rows:
        raise JaxsureError(f"--data={flag_values.data} has no case that matches --pattern")
    protocol.publish_table(pd.DataFrame(rows), Path(flag_values.output, "calibration.md"))
    protocol.save_image_grid([truths, results], Path(flag_values.output, "calibration.png"))
    return {"runs": rows}


if __name__ == "__main__":
    launch_experiment(__doc__, define_flags, run)
