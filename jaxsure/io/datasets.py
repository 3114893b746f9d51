"""Reading data sets prepared by TensorFlow Datasets, without TensorFlow or network access."""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from jaxsure.errors import JaxsureError, prefix_errors

if TYPE_CHECKING:
    from tensorflow_datasets.core.features import FeaturesDict

PREFIX = "tfds:"
_NAME_AND_SPLIT = re.compile(r"([^:]+(?::[\d*]+\.[\d*]+\.[\d*]+)?)(?::(.+))?")


def read_dataset(source: str) -> Iterator[np.ndarray]:
    """Yields the images of "tfds:NAME[:SPLIT]" in order. NAME may end in /CONFIG and :VERSION."""
    import imagecodecs
    import tensorflow_datasets as tfds  # It takes seconds to import.
    from tensorflow_datasets.proto import tf_example_pb2

    match = _NAME_AND_SPLIT.fullmatch(source.removeprefix(PREFIX))
    with prefix_errors(source):
        if match is None:
            raise JaxsureError("expected tfds:NAME or tfds:NAME:SPLIT")
        name, split = match[1], match[2] or "train"
        try:
            builder = tfds.core.read_only_builder.builder_from_files(name)
        except (tfds.core.registered.DatasetNotFoundError, ValueError) as error:
            raise JaxsureError(
                "no such data set has been prepared in TFDS_DATA_DIR; prepare it with "
                f"`tfds build {name} --file_format=parquet`"
            ) from error
        key = _find_image_key(builder.info.features)
        # TFDS's decoder silently wraps a 16-bit PNG that is declared as 8-bit, so it is bypassed.
        is_encoded = isinstance(builder.info.features[key], tfds.features.Image)
        is_float = builder.info.features[key].np_dtype == np.float32
        methods = tfds.decode.DeserializeMethod
        method = methods.RAW_BYTES if is_encoded else methods.DESERIALIZE_AND_DECODE
        try:
            examples = builder.as_data_source(split, deserialize_method=method)
        except (ValueError, KeyError, AssertionError, NotImplementedError, ImportError) as error:
            raise JaxsureError(f"cannot be read: {error}") from error
        if len(examples) != builder.info.splits[split].num_examples:
            raise JaxsureError(f"TFDS cannot slice this file format as {split}; name a whole split")
    for index in range(len(examples)):
        if is_encoded:
            feature = tf_example_pb2.Example.FromString(examples[index]).features.feature[key]
            pixels = imagecodecs.imread(feature.bytes_list.value[0])
            # TFDS stores a float's four bytes as four channels.
            yield pixels.view(np.float32) if is_float else pixels
        else:
            yield examples[index][key]


def _find_image_key(features: FeaturesDict) -> str:
    import tensorflow_datasets as tfds

    array_types = (tfds.features.Image, tfds.features.Tensor)
    keys = [
        key
        for key, feature in features.items()
        if isinstance(feature, array_types) and len(feature.shape) > 1
    ]
    if "image" not in keys and len(keys) != 1:
        raise JaxsureError(f"needs one image feature, or one named image; it has {keys or 'none'}")
    return "image" if "image" in keys else keys[0]
