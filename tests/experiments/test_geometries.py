"""The classical methods that the sensors are compared with."""

import numpy as np

from experiments.geometries import demosaic_malvar


def test_malvar_is_exact_for_linear_colour_ramps():
    rows, columns = np.indices((12, 14))
    image = np.dstack([3.0 * rows + columns, 40 - rows + 2 * columns, 90 - 2 * rows - 3 * columns])
    mosaic = image[rows, columns, rows % 2 + columns % 2]
    np.testing.assert_allclose(demosaic_malvar(mosaic)[2:-2, 2:-2], image[2:-2, 2:-2])
