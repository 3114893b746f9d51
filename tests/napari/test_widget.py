"""The plugin in a real napari viewer, on an Xvfb display."""

import shutil
import subprocess
import time

import numpy as np
import pytest
import scipy.ndimage

from tests.helpers import SIGMA, add_white_noise, compute_mse, make_scene

GREY = make_scene(0)


@pytest.fixture(scope="module")
def viewer(tmp_path_factory):
    if not shutil.which("Xvfb"):
        pytest.skip("Xvfb is not installed")
    # Qt aborts if its display closes, so Xvfb exits only after this process disconnects.
    command = ["Xvfb", "-terminate", "-displayfd", "1", "-nolisten", "tcp"]
    screen = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DISPLAY", f":{screen.stdout.readline().strip()}")
        patch.setenv("NAPARI_CONFIG", str(tmp_path_factory.mktemp("napari") / "settings.yaml"))
        import napari

        yield (instance := napari.Viewer())
        instance.close()


@pytest.fixture(scope="module")
def widget(viewer):
    return viewer.window.add_plugin_dock_widget("jaxsure", "Denoise")[1]


def click_button(widget, layer):
    widget.layer.value = layer
    widget.button.native.click()


def wait_until(predicate):
    from qtpy.QtWidgets import QApplication

    deadline = time.monotonic() + 120
    while not predicate():
        assert time.monotonic() < deadline
        QApplication.processEvents()
        time.sleep(0.005)


@pytest.mark.parametrize(
    "clean",
    [GREY, np.dstack([GREY, GREY * 0.8, GREY * 0.6]), np.stack([GREY] * 6)],
    ids=["image", "photograph", "movie"],
)
def test_denoise_adds_matching_result_and_residual_layers(viewer, widget, clean):
    y, names = add_white_noise(clean, 0), []
    layer = viewer.add_image(y, rgb=y.shape[-1] == 3, blending="additive", opacity=0.5)
    layer.scale, layer.translate = np.arange(layer.ndim) + 0.5, np.full(layer.ndim, 7)
    viewer.reset_view()
    viewer.layers.events.inserted.connect(lambda event: names.append(event.value.name))
    click_button(widget, layer)
    wait_until(lambda: widget.worker is None)
    result, removed = viewer.layers[-2:]
    assert [*names, result.name] == [
        f"{layer.name} {x}" for x in ("preview", "removed", "denoised")
    ]
    assert compute_mse(result.data, clean) < SIGMA**2 / 6
    np.testing.assert_allclose(result.data + removed.data, y, atol=1e-3)
    assert (result.blending, result.opacity) == ("additive", 0.5)
    for new in (result, removed):
        assert (tuple(new.scale), tuple(new.translate)) == (tuple(layer.scale), (7,) * layer.ndim)
        assert (new.rgb, new.axis_labels) == (layer.rgb, layer.axis_labels)


def test_error_is_shown_as_a_message(viewer, widget):
    click_button(widget, viewer.add_image(GREY > 120))
    wait_until(lambda: widget.worker is None)
    assert "bilevel" in widget.message.value
    assert widget.button.text == "Denoise"


def test_cancellation_leaves_no_layer_and_no_thread(viewer, widget):
    from qtpy.QtCore import QThreadPool

    click_button(widget, viewer.add_image(add_white_noise(np.stack([GREY] * 60), 0)))
    count = len(viewer.layers)
    wait_until(lambda: len(viewer.layers) > count)
    widget.button.native.click()
    wait_until(
        lambda: widget.worker is None and not QThreadPool.globalInstance().activeThreadCount()
    )
    assert (len(viewer.layers), widget.message.value) == (count, "Cancelled.")


def test_deconvolve_sharpens_a_layer_with_the_psf_of_another(viewer):
    psf = np.full((5, 5), 1 / 25, np.float32)
    blurred = add_white_noise(scipy.ndimage.convolve(GREY, psf), 0, 1.0)
    widget = viewer.window.add_plugin_dock_widget("jaxsure", "Deconvolve")[1]
    layer = viewer.add_image(blurred, name="cells", scale=(2, 2), blending="additive")
    widget.psf.value = layer
    click_button(widget, layer)
    assert "point-spread function" in widget.message.value
    widget.psf.value = viewer.add_image(psf)
    click_button(widget, layer)
    wait_until(lambda: widget.worker is None)
    result = viewer.layers["cells deconvolved"]
    assert (tuple(result.scale), result.blending) == ((2, 2), "additive")
    assert compute_mse(result.data, GREY) < compute_mse(blurred, GREY) / 2
    assert "held-out" in widget.message.value
