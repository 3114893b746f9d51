"""Super-resolution and demosaicking."""

import jax
import numpy as np
import PIL.Image
import pytest
import scipy.signal
import skimage.data
import skimage.transform

import jaxsure
from jaxsure import JaxsureError
from jaxsure.api.scan import Scan
from jaxsure.data.layout import Layout
from jaxsure.io.geometry import Geometry
from jaxsure.io.image import Image
from jaxsure.jobs.instruments import create_output_image
from jaxsure.reconstruction.operators.imaging import Downsample
from tests.helpers import add_white_noise, compute_mse, draw_normal
from tests.reconstruction.sensors.phantoms import CLEAN, compute_baseline

COLOUR = skimage.data.astronaut()[80:128, 180:228].astype(float)


def sample_mosaic(image, pattern):
    rows, columns = np.indices(image.shape[:2])
    channels = np.array(["RGB".index(colour) for colour in pattern])
    return image[rows, columns, channels[2 * (rows % 2) + columns % 2]]


@pytest.mark.parametrize("psf_shape", [(1, 1), (3, 4)])
def test_downsample_matches_scipy_and_scikit_image(psf_shape):
    psf = draw_normal((*psf_shape, 1), 1)
    x = draw_normal((5 + psf_shape[0], 8 + psf_shape[1], 2))
    operator = Downsample(x.shape, psf, factor=3)
    jaxsure.testing.check_operator(operator)
    expected = skimage.transform.downscale_local_mean(
        scipy.signal.convolve(x, psf, "valid"), (3, 3, 1)
    )
    np.testing.assert_allclose(operator(x), expected.ravel(), atol=1e-5)


@pytest.mark.parametrize("pattern", ["RGGB", "BGGR", "GRBG", "GBRG"])
def test_mosaic_of_odd_size_is_explained_by_its_image(pattern):
    image = COLOUR[:21, :18]
    problem, _ = Scan(sample_mosaic(image, pattern), "mosaic", 0, pattern=pattern)[0]
    np.testing.assert_allclose(problem.operator(image), problem.y, atol=1e-4)
    assert problem.measured.sum() == 21 * 18
    assert jaxsure.adjoint_error(jax.random.key(0), problem.operator) < 1e-6
    assert compute_mse(problem.plain_inverse, image) < 0.1 * image.var()


def test_super_resolution_beats_cubic_interpolation(cli):
    small = add_white_noise(skimage.transform.downscale_local_mean(CLEAN, 2), 0, 3)
    PIL.Image.fromarray(np.rint(small).astype("u1")).save("y.png")
    assert (
        cli("reconstruct", "y.png", "--sensor=downsample", "--factor=2", "--output=x.png")[0] == 0
    )
    cubic = compute_baseline(small, "downsample", factor=2)[..., 0]
    assert compute_mse(PIL.Image.open("x.png"), CLEAN) < 0.8 * compute_mse(cubic, CLEAN)


def test_demosaicking_beats_bilinear_interpolation(cli):
    mosaic = add_white_noise(sample_mosaic(COLOUR, "GRBG"), 0, 5)
    np.save("y.npy", mosaic)
    assert (
        cli("reconstruct", "y.npy", "--sensor=mosaic", "--pattern=GRBG", "--output=x.npy")[0] == 0
    )
    bilinear = compute_baseline(mosaic, "mosaic", pattern="GRBG")
    assert compute_mse(np.load("x.npy"), COLOUR) < 0.7 * compute_mse(bilinear, COLOUR)


def test_enlarged_image_covers_the_same_physical_extent():
    geometry = Geometry({"Y": 4.0, "X": 2.0}, {"Y": 10.0, "X": 10.0}, np.diag([2.0, 4, 5, 1]))
    source = Image(np.zeros((3, 3)), Layout((3, 3), "YX"), geometry=geometry)
    refined = create_output_image(source, np.zeros((6, 6)), Layout((6, 6), "YX")).geometry
    assert (refined.spacing, refined.origin) == ({"Y": 2, "X": 1}, {"Y": 9, "X": 9.5})
    np.testing.assert_allclose(refined.patient_affine @ [0.5, 2.5, 1, 1], [0, 4, 5, 1])


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (CLEAN, {"sensor": "downsample"}, "requires factor"),
        (CLEAN, {"sensor": "downsample", "factor": 1}, "factor"),
        (CLEAN, {"sensor": "downsample", "factor": 99}, "factor=99"),
        (CLEAN, {"sensor": "mosaic"}, "pattern must be one of"),
        (COLOUR, {"sensor": "mosaic", "pattern": "RGGB"}, "one channel"),
    ],
)
def test_inconsistent_geometry_raises(data, options, message):
    with pytest.raises(JaxsureError, match=message):
        jaxsure.reconstruct(data, **options)
