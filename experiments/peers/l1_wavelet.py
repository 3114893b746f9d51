"""sigpy's ℓ1-wavelet reconstruction, with its ESPIRiT maps."""

import numpy as np
import sigpy.mri

from experiments.peers import serve_request


def run(kspace: np.ndarray, weight: float) -> dict[str, np.ndarray]:
    """Returns the image, the maps, and the image's full k-space under sigpy's operator."""
    maps = sigpy.mri.app.EspiritCalib(kspace, show_pbar=False).run()
    image = sigpy.mri.app.L1WaveletRecon(kspace, maps, weight, show_pbar=False).run()
    return {"image": image, "maps": maps, "kspace": sigpy.mri.linop.Sense(maps)(image)}


if __name__ == "__main__":
    serve_request(run)
