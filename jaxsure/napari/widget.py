"""The dock widgets. Each has one button, which runs a task of `jobs.interactive` on a layer."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, cast

import napari
import numpy as np
from magicgui.widgets import (
    ComboBox,
    Container,
    Label,
    ProgressBar,
    PushButton,
    Widget,
    create_widget,
)
from napari.layers import Image
from napari.qt.threading import GeneratorWorker, create_worker

from jaxsure.napari import layers

if TYPE_CHECKING:
    from jaxsure.jobs.interactive import ViewerResult, ViewerTask

_PROGRESS_STEP_COUNT = 100


def _create_layer_selector(label: str) -> ComboBox:
    """Returns a menu that napari keeps in step with the viewer's image layers."""
    return cast(ComboBox, create_widget(annotation="napari.layers.Image", label=label))


class _TaskWidget(Container):
    """A layer selector, a button that starts or cancels the task, its progress and its verdict.

    Args:
      viewer: The viewer that receives the result.
      action: The button's text.
      result_suffix: The word that follows the input's name in the result's.
      other_inputs: Widgets to show below the layer selector.
    """

    def __init__(
        self,
        viewer: napari.Viewer,
        action: str,
        result_suffix: str,
        other_inputs: Sequence[Widget] = (),
    ) -> None:
        self._viewer, self._action, self._result_suffix = viewer, action, result_suffix
        self._preview: Image | None = None
        self.worker: GeneratorWorker | None = None
        self.layer = _create_layer_selector("Layer")
        self.button = PushButton(text=action)
        self.bar = ProgressBar(max=_PROGRESS_STEP_COUNT, visible=False)
        self.message = Label()
        self.message.native.setWordWrap(True)
        self.message.native.setTextFormat(type(self.message.native.textFormat()).PlainText)
        inputs = Container(widgets=[self.layer, *other_inputs], labels=bool(other_inputs))
        super().__init__(widgets=[inputs, self.button, self.bar, self.message], labels=False)
        self.button.clicked.connect(self._start_or_cancel)

    def _start(self, layer: Image) -> None:
        raise NotImplementedError

    def _start_or_cancel(self) -> None:
        if self.worker is not None:
            self.message.value = "Cancelled."
            self.worker.quit()
        elif self.layer.value is None:
            self.message.value = "Open an image first."
        else:
            self._start(self.layer.value)

    def _run_in_thread(
        self,
        task: Callable[[], ViewerTask],
        layer: Image,
        message: str,
        preview_region: tuple[slice, ...] | None = None,
    ) -> None:
        worker = self.worker = create_worker(task, _ignore_errors=True)

        def show_progress(update: np.ndarray | float) -> None:
            if worker.abort_requested:
                return
            if isinstance(update, float):
                self.bar.value = int(_PROGRESS_STEP_COUNT * update)
                return
            self._preview = layers.add_matching_layer(
                self._viewer, layer, update, "preview", preview_region
            )
            self.message.value = "This is a preview of the visible region. Processing the rest…"

        def show_result(result: ViewerResult) -> None:
            if not worker.abort_requested:
                self._add_result_layers(layer, result)

        worker.yielded.connect(show_progress)
        worker.returned.connect(show_result)
        worker.errored.connect(self._show_error)
        worker.finished.connect(self._reset)
        self.button.text, self.message.value = "Cancel", message
        self.bar.value, self.bar.visible = 0, True
        worker.start()

    def _add_result_layers(self, layer: Image, result: ViewerResult) -> None:
        preview, self._preview = self._preview, None
        # The result replaces the data of the preview, unless the user has closed it.
        if preview is not None and preview in self._viewer.layers:
            preview.data, preview.translate = result.output, layer.translate
            preview.name = f"{layer.name} {self._result_suffix}"
        else:
            layers.add_matching_layer(self._viewer, layer, result.output, self._result_suffix)
        if result.removed is not None:
            layers.add_residual_layer(self._viewer, layer, result.removed)
        self.layer.value, self.message.value = layer, result.message

    def _show_error(self, error: Exception) -> None:
        self.message.value = f"Not {self._result_suffix}: {error}"

    def _reset(self) -> None:
        if self._preview in self._viewer.layers:
            self._viewer.layers.remove(self._preview)
        self.worker = self._preview = None
        self.button.text, self.bar.visible = self._action, False


class DenoiseWidget(_TaskWidget):
    def __init__(self, viewer: napari.Viewer) -> None:
        super().__init__(viewer, "Denoise", "denoised")

    def _start(self, layer: Image) -> None:
        pixels, axes = (
            layers.get_full_resolution_data(layer),
            layers.infer_axes(self._viewer, layer),
        )
        region = layers.find_visible_region(self._viewer, layer, axes)

        def denoise() -> ViewerTask:
            from jaxsure.jobs import interactive  # JAX is imported off the main thread.

            return (yield from interactive.denoise_with_preview(pixels, pixels[region], axes))

        self._run_in_thread(denoise, layer, "Estimating the noise…", region)


class DeconvolveWidget(_TaskWidget):
    def __init__(self, viewer: napari.Viewer) -> None:
        self.psf = _create_layer_selector("PSF")
        super().__init__(viewer, "Deconvolve", "deconvolved", [self.psf])

    def _start(self, layer: Image) -> None:
        if self.psf.value in (None, layer):
            self.message.value = "Open the point-spread function as another layer, and select it."
            return
        pixels, axes = (
            layers.get_full_resolution_data(layer),
            layers.infer_axes(self._viewer, layer),
        )
        psf = layers.get_full_resolution_data(self.psf.value)

        def deconvolve() -> ViewerTask:
            from jaxsure.jobs import interactive  # JAX is imported off the main thread.

            return (yield from interactive.deconvolve(pixels, psf, axes))

        self._run_in_thread(deconvolve, layer, "Deconvolving…")
