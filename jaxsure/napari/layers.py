"""Reading the geometry of a napari image layer, and creating layers that match it."""

import napari
import numpy as np
from napari.layers import Image
from numpy.typing import ArrayLike

_MAX_PREVIEW_SIZE = 512
_GEOMETRY_PROPERTIES = ("scale", "translate", "rotate", "shear", "affine", "axis_labels", "units")
_DISPLAY_PROPERTIES = ("colormap", "gamma", "contrast_limits", "blending", "opacity")
_MAX_CONTRAST_SAMPLES = 2**20


def get_full_resolution_data(layer: Image) -> ArrayLike:
    return layer.data[0] if layer.multiscale else layer.data


def infer_axes(viewer: napari.Viewer, layer: Image) -> str:
    """Returns axis letters: Y and X for the displayed axes, S for colour, and Q for the others."""
    letters = ["Q"] * layer.ndim
    for letter, viewer_axis in zip("YX", viewer.dims.displayed[-2:], strict=True):
        letters[viewer_axis - viewer.dims.ndim + layer.ndim] = letter
    return "".join(letters) + ("S" if layer.rgb else "")


def find_visible_region(viewer: napari.Viewer, layer: Image, axes: str) -> tuple[slice, ...]:
    """Returns the centre of the visible part of the current plane, in full-resolution indices."""
    position = np.rint(layer.world_to_data(viewer.dims.point)).astype(int)
    corners = (layer.corner_pixels * layer.downsample_factors[layer.data_level]).astype(int)
    region = []
    for axis, size in enumerate(layer.level_shapes[0][: layer.ndim]):
        if axes[axis] in "YX":
            first, last = corners[:, axis]
        else:
            first = last = np.clip(position[axis], 0, size - 1)
        margin = max(last + 1 - first - _MAX_PREVIEW_SIZE, 0) // 2
        region.append(slice(int(first + margin), int(last + 1 - margin)))
    return tuple(region)


def add_matching_layer(
    viewer: napari.Viewer,
    source: Image,
    pixels: np.ndarray,
    suffix: str,
    region: tuple[slice, ...] | None = None,
) -> Image:
    """Adds a layer with the geometry and display of `source`, over `region` or all of it."""
    properties = _get_properties(source, ("rgb", *_GEOMETRY_PROPERTIES, *_DISPLAY_PROPERTIES))
    if region is not None:
        corner = np.array([part.start for part in region])
        properties["translate"] = source.translate + source.rotate @ (source.scale * corner)
    return viewer.add_image(pixels, name=f"{source.name} {suffix}", **properties)


def add_residual_layer(viewer: napari.Viewer, source: Image, removed: np.ndarray) -> None:
    """Adds a hidden layer whose contrast spans four standard deviations around zero."""
    samples = removed.flat[:: removed.size // _MAX_CONTRAST_SAMPLES + 1]
    limit = 4 * float(np.nanstd(samples)) or 1
    viewer.add_image(
        removed,
        name=f"{source.name} removed",
        visible=False,
        contrast_limits=(-limit, limit),
        **_get_properties(source, ("rgb", *_GEOMETRY_PROPERTIES)),
    )


def _get_properties(layer: Image, names: tuple[str, ...]) -> dict[str, object]:
    return {name: getattr(layer, name) for name in names}
