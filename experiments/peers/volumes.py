"""BM4D, and dipy's MP-PCA and Patch2Self."""

import numpy as np

from experiments.peers import serve_request


def run_method(
    method: str, noisy: np.ndarray, sigma: float = 0, b_values: np.ndarray | None = None
) -> dict[str, np.ndarray]:
    """Returns the denoised stack. For dipy's methods, `noisy` is (X, Y, Z, directions)."""
    if method == "bm4d":
        import bm4d

        vars(np).setdefault("trapz", np.trapezoid)  # bm4d uses the name that NumPy 2 removed.
        return {"output": bm4d.bm4d(noisy, sigma)}
    from dipy.denoise import localpca, patch2self

    if method == "mppca":
        return {"output": localpca.mppca(noisy)}
    return {"output": patch2self.patch2self(noisy, b_values)}


if __name__ == "__main__":
    serve_request(run_method)
