"""Each command from its flags to its files, and its one-line errors."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import tifffile

import jaxsure
from jaxsure.cli.main import main
from jaxsure.io.image import Image
from jaxsure.io.images import read_images, write_images
from tests.helpers import (
    SMALL_FLAGS,
    add_white_noise,
    compute_mse,
    make_scene,
)

CLEAN = make_scene(100)
NOISY = add_white_noise(CLEAN, 100)


@pytest.fixture(autouse=True)
def _create_files(tmp_path, monkeypatch, model):
    monkeypatch.chdir(tmp_path)
    for directory in ("in/sub", "empty"):
        Path(directory).mkdir(parents=True)
    np.save("in/a.npy", NOISY)
    PIL.Image.fromarray(np.clip(np.rint(NOISY), 0, 255).astype("u1")).save("in/b é.PNG")
    tifffile.imwrite("in/sub/c.tif", np.rint(NOISY + 1000).astype(">u2"), compression="lzw")
    Path("in/._a.npy").write_text("left by macOS")
    Path("broken.png").write_text("not a picture")
    Path("old").write_text("precious")
    jaxsure.save_model(model, "model")


def read_report():
    return json.loads(Path("r.json").read_text())


def read_all_files():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def test_train_reads_a_flagfile_and_denoise_applies_the_model(cli):
    Path("flags").write_bytes(b"\xef\xbb\xbf# A comment\r\n\r\n--sigma=25\r\n--steps=150\r\n")
    status, lines = cli("train", "in", "--output=m", "--flagfile=flags", *SMALL_FLAGS)
    assert status == 0
    assert any("step 150" in line for line in lines)
    assert cli("denoise", "in/a.npy", "--model=m", "--output=a.npy")[0] == 0
    assert compute_mse(np.load("a.npy"), CLEAN) < compute_mse(NOISY, CLEAN) / 4


def test_divergence_flags_select_the_estimator_of_the_report(cli):
    options = ("--seconds=0", "--divergence=monte_carlo", "--epsilon=2", "--report=r.json")
    assert cli("denoise", "in/a.npy", "--output=a.npy", *options)[0] == 0
    expected = jaxsure.assess(NOISY, estimator=jaxsure.MonteCarlo(epsilon=2.0))
    np.testing.assert_allclose(np.load("a.npy"), expected.output, atol=0.01)
    # So large a step gives a figure that no other estimator would.
    assert read_report()["predicted_mse"] == pytest.approx(expected.mse, rel=1e-3)
    assert expected.mse > 3 * compute_mse(expected.output, CLEAN)


def test_directory_output_keeps_names_dtypes_and_units(cli, model):
    flags = ("--model=model", "--output=out", "--report=r.json", "--risk_map=maps")
    assert cli("denoise", "in", *flags)[0] == 0
    expected = jaxsure.denoise(NOISY, model)
    np.testing.assert_allclose(np.load("out/a.npy"), expected, atol=1e-3)
    png, tiff = np.asarray(PIL.Image.open("out/b é.PNG")), tifffile.imread("out/sub/c.tif")
    assert (png.dtype, tiff.dtype) == ("u1", "u2")
    assert compute_mse(png, expected) < 1 > compute_mse(tiff - 1000.0, expected)
    assert read_report()["sigma"] == 25
    assert read_report()["files"][0]["predicted_mse"] == pytest.approx(
        jaxsure.assess(NOISY, model).mse
    )
    assert PIL.Image.open("maps/sub/c.tif.png").width > 500


def test_denoise_with_steps_trains_on_its_input(cli, training_images):
    np.save("stack.npy", training_images)
    flags = ("--sigma=25", "--steps=150", "--output=out.tif", "--report=r.json", *SMALL_FLAGS)
    status, lines = cli("denoise", "stack.npy", *flags)
    assert status == 0
    assert "axes as QYX" in lines[0]
    assert compute_mse(tifffile.imread("out.tif")[0], make_scene(0)) < 625 / 4
    assert read_report()["files"][0]["predicted_from"] == "held-out pixels"


@pytest.mark.parametrize("flags", [("--model=model",), ("--seconds=0",)])
def test_unreadable_file_does_not_stop_the_directory(cli, flags):
    Path("broken.png").rename("in/0.png")
    status, lines = cli("denoise", "in", *flags, "--output=out")
    assert status == 1
    assert sum("0.png" in line for line in lines) == 1
    assert len(list(Path("out").rglob("*.*"))) == 3


TRAIN = ("train", "--output=old", "--overwrite", "--steps=9", *SMALL_FLAGS)
DENOISE = ("denoise", "--model=model")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((*TRAIN, "missing", "--sigma=25"), "no such file"),
        ((*TRAIN, "empty", "--sigma=25"), "no images"),
        ((*TRAIN, "broken.png", "--sigma=25"), "broken.png: cannot be read"),
        ((*TRAIN, "in", "--sigma=-1"), "sigma must be"),
        ((*TRAIN, "in", "--sigma=nan"), "sigma must be"),
        ((*TRAIN, "in", "--sigma=250"), "measures 2"),
        ((*TRAIN, "in", "--sigma=25", "--learning_rate=1e30"), "loss became"),
        ((*TRAIN, "in", "--sigma=25", "--seconds=5"), "not both"),
        ((*TRAIN, "in", "--sigma=25", "--activation=relu"), "does not apply"),
        ((*TRAIN, "in", "--sigma=25", "--probes=0"), "probes"),
        ((*TRAIN, "in", "--sigma=25", "--divergence=exact", "--radius=3"), "receptive radius"),
        ((*TRAIN, "in", "--sigma=25", "--trust_sigma", "false"), "unexpected argument"),
        ((*TRAIN, "in", "--sigmaa=25"), "Unknown command line flag"),
        (("train", "in", "--output=m", "--network=dncnn", "--divergence=hutchinson"), "kinks"),
        (("train", "in", "--output=old", "--sigma=25"), "already exists"),
        (("train", "in", "--output=old/m", "--sigma=25"), "not a writable directory"),
        (("train", "in", "--sigma=25"), "--output is required"),
        ((*DENOISE, "in/a.npy", "--output=in/a.npy", "--overwrite"), "never overwritten"),
        ((*DENOISE, "in/a.npy", "--output=o.npy", "--report=model", "--overwrite"), "is an input"),
        ((*DENOISE, "in", "--output=in"), "within the input"),
        ((*DENOISE, "in/a.npy", "--output=o.png"), "PNG cannot hold float32"),
        ((*DENOISE, "in/a.npy", "--output=o.gif"), "must end in"),
        ((*DENOISE, "in/a.npy", "--output=o.npy", "--batch_size=4"), "is for training"),
        ((*DENOISE, "in", "--output=o", "--divergence=exact", "--radius=3"), "receptive radius"),
        (("denoise", "in", "--model=old", "--output=o"), "cannot be read as a model"),
        ((*DENOISE, "in/a.npy", "--output=o.npy", "--divergence=closed_form"), "hollow network"),
        ((*DENOISE, "in/a.npy", "--output=o.npy", "--intercept=3"), "give --gain"),
        ((*DENOISE, "in/a.npy", "--output=o.npy", "--flagfile=old"), "argument 'precious'"),
        (("denoise", "in/a.npy", "--output=o.npy", "--init=random", "--seconds=0"), "needs time"),
        ((*TRAIN, "tfds:"), "expected tfds:NAME"),
        ((*TRAIN, "in", "--coordinator=127.0.0.1:1"), "together"),
        ((*TRAIN, "missing", "--loss=nowhere:Loss"), "cannot import the loss nowhere:Loss"),
        ((*TRAIN, "missing", "--loss=jaxsure:Missing"), "cannot import the loss"),
        ((*TRAIN, "missing", "--loss=jaxsure:sure"), "subclass or an instance of Loss"),
        ((*TRAIN, "missing", "--loss=surer"), "loss must be one of"),
        ((*TRAIN, "missing", "--loss=mse"), "needs the clean images"),
        ((*TRAIN, "missing", "--divergence=a:b:c"), "cannot import the divergence"),
        (("denoise", "missing", "--output=o", "--divergence=jaxsure:UNet"), "of Estimator"),
        (("reconstruct", "missing", "--output=o", "--network=jaxsure:SURE"), "of Module"),
        (("clean",), "unknown command"),
    ],
)
def test_invalid_arguments_print_one_error_line_and_modify_no_files(cli, arguments, message):
    before = read_all_files()
    status, lines = cli(*arguments)
    assert status != 0
    assert len(lines) == 1
    assert message in lines[0]
    assert read_all_files() == before


@pytest.mark.slow
def test_directory_with_mixed_scales_sizes_and_channels_is_denoised(cli):
    clean = {
        "a.npy": make_scene(1, (90, 70)),
        "b.tif": make_scene(2),
        "c.npy": np.dstack([make_scene(3)] * 3),
    }
    scales = {"a.npy": 1 / 255, "b.tif": 100, "c.npy": 1}
    Path("mixed").mkdir()
    for name, image in clean.items():
        write_images(
            Path("mixed", name), [Image.from_array(add_white_noise(image, 0) * scales[name])]
        )
    np.save("mixed/blank.npy", np.ones((40, 40)))
    assert (
        cli("denoise", "mixed", "--output=out", "--steps=2", "--batch_size=2", "--patch_size=32")[0]
        == 0
    )
    for name, image in clean.items():
        assert compute_mse(read_images(Path("out", name))[0].pixels / scales[name], image) < 625 / 5
    assert Path("out/blank.npy").read_bytes() == Path("mixed/blank.npy").read_bytes()


def test_noise_prints_and_plots_its_fit(capsys):
    np.save(
        "p.npy", 8.0 * np.random.default_rng(0).poisson((make_scene(0, (256, 256)) - 60) / 8) + 100
    )
    main(["noise", "p.npy", "--output=fit.png", "--report=r.json"])
    assert "Poisson-Gaussian" in capsys.readouterr().out
    channel = read_report()["noise"]["channels"][0]
    assert (channel["gain"], channel["intercept"]) == pytest.approx((8, -800), rel=0.1)
    assert PIL.Image.open("fit.png").width > 500


def test_logdir_receives_json_lines_and_tensorboard_events(cli):
    assert cli(*TRAIN, "in", "--logdir=logs")[0] == 0
    rows = list(map(json.loads, Path("logs/metrics.jsonl").read_text().splitlines()))
    assert [rows[0]["step"], rows[-1]["step"]] == [0, 9]
    assert rows[-1]["held_out_mse"] < 0.9 * rows[0]["held_out_mse"]
    assert rows[-1]["held_out_mse"] == pytest.approx(jaxsure.load_model("old").held_out_mse)
    events = b"".join(path.read_bytes() for path in Path("logs").glob("events.*"))
    assert events.count(b"held_out_mse") == len(rows)


@pytest.mark.slow
def test_demo_writes_its_figure_and_predicts_its_error(cli):
    assert cli("demo", "--steps=40", "--report=r.json")[0] == 0
    assert PIL.Image.open("jaxsure-demo/jaxsure-demo.png").width > 1000
    assert read_report()["psnr"] > 24
    assert read_report()["predicted_mse"] == pytest.approx(read_report()["true_mse"], rel=0.1)


def test_help_does_not_import_jax():
    program = (
        "import sys, jaxsure.cli.main as m; m.main(['--help']); assert 'jax' not in sys.modules"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0
    assert "jaxsure train" in result.stdout


def test_plugin_in_the_working_directory_is_imported_and_its_error_is_one_line(cli):
    Path("faulty_loss.py").write_text("raise RuntimeError('first line\\nsecond line')\n")
    status, lines = cli("train", "missing", "--output=m", "--loss=faulty_loss:Loss")
    assert (status, len(lines)) == (1, 1)
    assert lines[0].endswith("RuntimeError: first line")
