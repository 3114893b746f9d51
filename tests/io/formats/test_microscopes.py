"""ND2, CZI and LIF, in minimal files that follow each format's layout."""

import struct
from pathlib import Path

import nd2
import numpy as np
import pytest
import tifffile

from jaxsure import JaxsureError
from jaxsure.io.images import read_images
from tests.helpers import compute_mse
from tests.io.helpers import (
    CLEAN,
    NOISE_SIGMA,
    NOISY_VOLUME,
    SPACING,
    make_pixels,
    read_image,
    transform_file,
    truncate_file,
)

CHANNEL_COLOURS = {"DAPI": (0, 0, 255), "mCherry": (255, 64, 0)}


def encode_nd2_variant(name, value):
    if isinstance(value, dict):
        children = "".join(encode_nd2_variant(*item) for item in value.items())
        return f'<{name} runtype="CLxListVariant">{children}</{name}>'
    runtype = {bool: "bool", int: "lx_uint32", float: "double", str: "CLxStringW"}[type(value)]
    text = str(value).lower() if runtype == "bool" else value
    return f'<{name} runtype="{runtype}" value="{text}"/>'


def save_nd2(path, frames, is_colour=False, is_calibrated=True):
    """Writes version 2.1, whose metadata is XML. `frames` is (Z, Y, X, components), as stored."""
    depth, height, width, component_count = frames.shape
    planes = {
        f"a{index}": {
            "sDescription": name,
            "uiColor": int.from_bytes(colour, "little"),
            "uiCompCount": 3 if is_colour else 1,
            "pFluorescentProbe": {"m_sName": name},
        }
        for index, (name, colour) in enumerate(
            list(CHANNEL_COLOURS.items())[: 1 if is_colour else component_count]
        )
    }
    z_loop = {"uiCount": depth, "dZStep": SPACING["Z"], "dZLow": 0.0, "dZHigh": 2.0 * (depth - 1)}
    metadata = {
        "ImageAttributes": {
            "uiWidth": width,
            "uiHeight": height,
            "uiWidthBytes": frames.strides[1],
            "uiComp": component_count,
            "uiBpcInMemory": 8 * frames.itemsize,
            "uiBpcSignificant": 8 * frames.itemsize,
            "uiSequenceCount": depth,
        },
        "ImageMetadataSeq|0": {
            "bCalibrated": is_calibrated,
            "dCalibration": SPACING["X"] if is_calibrated else 0.0,
            "sPicturePlanes": {"uiCount": len(planes), "sPlane": planes},
        },
        "ImageMetadata": {"eType": 4, "uLoopPars": z_loop | {"iType": 2, "dZHome": 0.0}},
    }
    chunks = {
        f"{name}!": encode_nd2_variant("no_name", x)
        .join(["<?xml version='1.0'?><variant>", "</variant>"])
        .encode()
        for name, x in metadata.items()
    }
    chunks |= {f"ImageDataSeq|{i}!": bytes(8) + frame.tobytes() for i, frame in enumerate(frames)}

    def encode_chunk(name, content, name_size=4072):
        header = struct.pack("<IIQ", 0x0ABECEDA, name_size, len(content))
        return header + name.encode().ljust(name_size, b"\0") + content

    content = encode_chunk("ND2 FILE SIGNATURE CHUNK NAME01!", b"Ver2.1".ljust(64, b"\0"), 32)
    chunk_map = b""
    for name, chunk in chunks.items():
        chunk_map += name.encode() + struct.pack("<QQ", len(content), len(chunk))
        content += encode_chunk(name, chunk)
    chunk_map += b"ND2 CHUNK MAP SIGNATURE 0000001!" + struct.pack("<Q", len(content))
    Path(path).write_bytes(content + encode_chunk("ND2 FILEMAP SIGNATURE NAME 0001!", chunk_map))


def save_czi(path, scenes):
    """`scenes` is (scenes, C, Z, Y, X) in uint16, or has a last axis of BGR in uint8."""

    def encode_segment(name, content):
        content = content.ljust(-(-len(content) // 32) * 32, b"\0")
        return struct.pack("<16sqq", name, len(content), len(content)) + content

    segments, entries, header_size = b"", [], 544
    for index in np.ndindex(scenes.shape[:3]):
        plane = scenes[index]
        extents = [("X", 100 * index[0], plane.shape[1]), ("Y", 0, plane.shape[0])]
        extents += [(axis, start, 1) for axis, start in zip("ZCS", index[::-1], strict=True)]
        pixel_type, position = 3 if plane.ndim == 3 else 1, header_size + len(segments)
        entry = struct.pack("<2siqii6xi", b"DV", pixel_type, position, 0, 0, len(extents))
        for axis, start, size in extents:
            entry += struct.pack("<4siifi", axis.encode(), start, size, 0, size)
        entries.append(entry)
        block_header = (struct.pack("<iiq", 0, 0, plane.nbytes) + entry).ljust(256, b"\0")
        segments += encode_segment(b"ZISRAWSUBBLOCK", block_header + plane.tobytes())
    channels = "".join(
        f'<Channel Id="Channel:{index}" Name="{name}">'
        f"<Color>#FF{bytes(colour).hex()}</Color></Channel>"
        for index, (name, colour) in enumerate(list(CHANNEL_COLOURS.items())[: scenes.shape[1]])
    )
    distances = "".join(
        f'<Distance Id="{axis}"><Value>{step / 1e6}</Value></Distance>'
        for axis, step in SPACING.items()
    )
    xml = (
        f"<ImageDocument><Metadata><Information><Image><Dimensions><Channels>{channels}</Channels>"
        f"</Dimensions></Image></Information><Scaling><Items>{distances}</Items></Scaling>"
        "</Metadata></ImageDocument>"
    ).encode()
    metadata_position = header_size + len(segments)
    segments += encode_segment(b"ZISRAWMETADATA", struct.pack("<i252x", len(xml)) + xml)
    header = struct.pack("<ii44xqq", 1, 0, header_size + len(segments), metadata_position)
    segments += encode_segment(
        b"ZISRAWDIRECTORY", struct.pack("<i124x", len(entries)) + b"".join(entries)
    )
    Path(path).write_bytes(encode_segment(b"ZISRAWFILE", header.ljust(512, b"\0")) + segments)


def save_lif(path, volume):
    sizes, strides = volume.shape[::-1], volume.strides[::-1]
    dimensions = "".join(
        f'<DimensionDescription DimID="{axis + 1}" NumberOfElements="{size}" Origin="0" Unit="m" '
        f'Length="{(size - 1) * SPACING["XYZ"[axis]] / 1e6}" BitInc="0" BytesInc="{stride}"/>'
        for axis, (size, stride) in enumerate(zip(sizes, strides, strict=True))
    )
    xml = (
        '<LMSDataContainerHeader Version="2"><Element Name="project"><Children><Element Name="a">'
        '<Data><Image><ImageDescription><Channels><ChannelDescription DataType="0" ChannelTag="0" '
        'Resolution="16" NameOfMeasuredQuantity="" Min="0" Max="65535" Unit="" LUTName="Gray" '
        f'IsLUTInverted="0" BytesInc="0" BitInc="0"/></Channels><Dimensions>{dimensions}'
        f'</Dimensions></ImageDescription></Image></Data><Memory Size="{volume.nbytes}" '
        'MemoryBlockID="M"/></Element></Children></Element></LMSDataContainerHeader>'
    )
    header = struct.pack("<IIBI", 0x70, 2 * len(xml) + 5, 0x2A, len(xml)) + xml.encode("utf-16-le")
    block = struct.pack("<IIBQBI", 0x70, 16, 0x2A, volume.nbytes, 0x2A, 1) + b"M\0"
    Path(path).write_bytes(header + block + volume.tobytes())


def assert_ome_tiff_matches(path, volumes, spacing):
    """Each of `volumes` is (Z, C, Y, X)."""
    with tifffile.TiffFile(path) as file:
        assert {series.axes for series in file.series} == {"ZCYX"}
        np.testing.assert_array_equal([series.asarray() for series in file.series], volumes)
        images = tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]
    pixels = (images[0] if len(volumes) > 1 else images)["Pixels"]
    steps = {
        axis: pixels[f"PhysicalSize{axis}"] for axis in "XYZ" if f"PhysicalSize{axis}" in pixels
    }
    assert steps == pytest.approx(spacing)
    colours = {x["Name"]: tuple(struct.pack(">i", x["Color"])[:3]) for x in pixels["Channel"]}
    assert colours == CHANNEL_COLOURS


@pytest.mark.parametrize("is_calibrated", [True, False])
def test_nd2_keeps_its_axes_calibrated_steps_and_channels(is_calibrated):
    frames = make_pixels((3, 8, 10, 2), "u2")
    save_nd2("a.nd2", frames, is_calibrated=is_calibrated)
    assert transform_file("a.nd2", "b.tif") == ""
    spacing = {"X": 0.25, "Y": 0.25, "Z": 2} if is_calibrated else {"Z": 2}
    assert_ome_tiff_matches("b.tif", [np.moveaxis(frames, 3, 1)], spacing)


def test_colour_nd2_is_read_as_rgb():
    blue_green_red = make_pixels((2, 8, 12, 3), "u1")
    save_nd2("a.nd2", blue_green_red, is_colour=True)
    # The library keeps the stored order, and labels the first component as blue light.
    with nd2.ND2File("a.nd2") as file:
        np.testing.assert_array_equal(file.asarray(), blue_green_red)
        assert file.metadata.channels[0].channel.emissionLambdaNm < 450
    image = read_image("a.nd2")
    assert image.layout.axes == "ZYXS"
    np.testing.assert_array_equal(image.pixels, blue_green_red[..., ::-1])


def test_czi_scenes_keep_their_axes_steps_and_channels():
    scenes = make_pixels((2, 2, 3, 8, 10), "u2")
    save_czi("a.czi", scenes)
    assert transform_file("a.czi", "b.tif") == ""
    assert_ome_tiff_matches("b.tif", scenes.swapaxes(1, 2), SPACING)


def test_colour_czi_is_read_as_rgb():
    blue_green_red = make_pixels((1, 1, 1, 8, 10, 3), "u1")
    save_czi("a.czi", blue_green_red)
    np.testing.assert_array_equal(read_image("a.czi").pixels, blue_green_red[0, 0, 0, ..., ::-1])


def test_lif_in_a_directory_is_denoised_to_ome_tiff(cli):
    Path("in").mkdir()
    save_lif("in/a.lif", NOISY_VOLUME.astype("u2"))
    assert cli("denoise", "in", "--output=out")[0] == 0
    with tifffile.TiffFile("out/a.lif.ome.tif") as file:
        assert compute_mse(file.asarray(), CLEAN) < NOISE_SIGMA**2 / 6
        assert file.series[0].axes == "ZYX"
    assert read_image("out/a.lif.ome.tif").geometry.spacing == pytest.approx(SPACING)
    assert "only read" in cli("denoise", "in/a.lif", "--output=x.lif")[1][-1]


@pytest.mark.parametrize("name", ["a.nd2", "a.czi", "a.lif"])
def test_truncated_file_is_rejected_in_one_line(name, cli):
    volume = NOISY_VOLUME.astype("u2")
    save_nd2("a.nd2", np.stack([volume, volume], axis=-1))
    save_czi("a.czi", volume[None, None])
    save_lif("a.lif", volume)
    for removed_bytes in (100, 3000):
        truncate_file(name, -removed_bytes)
        with pytest.raises(JaxsureError, match=name):
            read_images(Path(name))
    status, lines = cli("denoise", name, "--output=b.tif")
    assert (status, len(lines), Path("b.tif").exists()) == (1, 1, False)
