"""python -m experiments.photographs --pairs=DIR [--bm3d_sigmas=S,S] --output=DIR

Denoises each real photograph with no settings, and scores it against its reference. DIR holds
noisy/NAME and reference/NAME, as for cc15 and SIDD, or NAME_real.EXT and NAME_mean.EXT, as for
PolyU. Writes photographs.md, with each image's gain and the worst one, and photographs.png.
"""

import functools
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from absl import flags

import jaxsure
from experiments import protocol
from experiments.runs import Task, get_run_path, launch_experiment, parse_number_list, run_sweep
from jaxsure.errors import JaxsureError
from jaxsure.jobs.inputs import list_images
from jaxsure.program import Report, get_required_path

_NOISY_SUFFIX, _REFERENCE_SUFFIX = "_real", "_mean"
_DISPLAY_CROP, _MAX_DISPLAYED_IMAGES = np.s_[160:352, 160:352], 5
# The difference between input and output is drawn amplified by this factor, about mid-grey.
_RESIDUAL_AMPLIFICATION = 4


class ImagePair(NamedTuple):
    name: str
    noisy_path: Path
    reference_path: Path

    def load_images(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the noisy image and the reference."""
        noisy, reference = (
            protocol.load_clean_images(path)[0] for path in (self.noisy_path, self.reference_path)
        )
        return noisy, reference


def define_flags(flag_values: flags.FlagValues) -> None:
    flags.DEFINE_string("pairs", None, "A directory of 8-bit image pairs.", flag_values=flag_values)
    flags.DEFINE_list("bm3d_sigmas", [], "Also run BM3D at these levels.", flag_values=flag_values)
    flags.DEFINE_string(
        "output", "runs/photographs", "The directory for results.", flag_values=flag_values
    )


def run(flag_values: flags.FlagValues) -> Report:
    pairs, weights = (
        find_pairs(get_required_path(flag_values, "pairs")),
        protocol.hash_bundled_weights(),
    )
    tasks: list[Task] = []
    output_paths = {}
    for pair in pairs:
        for sigma in (None, *parse_number_list(flag_values, "bm3d_sigmas", float)):
            settings = {
                "path": str(pair.noisy_path),
                "method": f"BM3D, σ = {sigma:g}" if sigma else "jaxsure",
                "weights": None if sigma else weights,
            }
            output_path = output_paths[pair, sigma] = get_run_path(flag_values, settings, ".npy")
            tasks.append((settings, functools.partial(_score_pair, pair, sigma, output_path)))
    rows = run_sweep(flag_values, tasks)

    scores = pd.DataFrame(rows)
    scores["image"] = scores.path.map({str(pair.noisy_path): pair.name for pair in pairs})
    table = scores.pivot(index=["image", "input"], columns="method", values="psnr")
    table = table.reset_index("input")
    gains = table["gain"] = table["jaxsure"] - table["input"]
    worst_name = gains.idxmin()
    summary = {"Mean": table.mean(), f"Worst gain: {worst_name}": table.loc[worst_name]}
    table = pd.concat([table, pd.DataFrame(summary).T]).rename_axis("image")
    protocol.publish_table(table.reset_index(), Path(flag_values.output, "photographs.md"))

    displayed_pairs = pairs[:: -(-len(pairs) // _MAX_DISPLAYED_IMAGES)]
    panel_rows = [_build_panels(pair, output_paths[pair, None]) for pair in displayed_pairs]
    protocol.save_image_grid(panel_rows, Path(flag_values.output, "photographs.png"))
    return {
        "mean_gain_db": float(gains.mean()),
        "worst_gain_db": float(gains.min()),
        "worst_image": worst_name,
        "runs": rows,
    }


def find_pairs(directory: Path) -> list[ImagePair]:
    if (directory / "noisy").is_dir():
        pairs = [
            ImagePair(path.stem, path, directory / "reference" / path.name)
            for path in list_images(directory / "noisy")
        ]
    else:
        pairs = [
            ImagePair(name, path, path.with_stem(name + _REFERENCE_SUFFIX))
            for path in list_images(directory)
            if (name := path.stem.removesuffix(_NOISY_SUFFIX)) != path.stem
        ]
    if not pairs:
        raise JaxsureError(f"--pairs={directory} has neither noisy/ nor *{_NOISY_SUFFIX}.* images")
    for pair in pairs:
        if not pair.reference_path.exists():
            raise JaxsureError(f"{pair.noisy_path} has no reference at {pair.reference_path}")
    return pairs


def _score_pair(pair: ImagePair, bm3d_sigma: float | None, output_path: Path) -> Report:
    noisy, reference = pair.load_images()
    output = np.rint(protocol.run_bm3d(noisy, bm3d_sigma) if bm3d_sigma else jaxsure.denoise(noisy))
    np.save(output_path, output)
    return {
        "input": protocol.score_psnr(noisy, reference),
        "psnr": protocol.score_psnr(output, reference),
    }


def _build_panels(pair: ImagePair, output_path: Path) -> dict[str, np.ndarray]:
    (noisy, reference), output = pair.load_images(), np.load(output_path)
    panels = protocol.label_with_psnr({"Noisy": noisy, "jaxsure": output}, reference)
    panels |= {"Removed": 128 + _RESIDUAL_AMPLIFICATION * (noisy - output), "Reference": reference}
    if min(noisy.shape[:2]) < 512:
        return panels
    return {title: image[_DISPLAY_CROP] for title, image in panels.items()}


if __name__ == "__main__":
    launch_experiment(__doc__, define_flags, run)
