"""Flagfiles are UTF-8, may nest, and are never overwritten."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import (
    add_white_noise,
    make_scene,
)


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("a.npy", add_white_noise(make_scene(0), 0))


def test_flagfile_is_utf_8_in_any_locale():
    Path("inner").write_text("--report=données.json\r\n", encoding="utf-8-sig")
    Path("outer").write_text("# é\n\n--flagfile=inner\n", encoding="utf-8-sig")
    # Opening a file in the locale's encoding is an error under these options.
    program = (
        "from jaxsure.program.parsing import expand_flagfiles;"
        "import warnings; warnings.simplefilter('error', EncodingWarning);"
        "print(ascii(list(expand_flagfiles(['--flagfile', 'outer', 'x'], []))))"
    )
    strict = ["-X", "warn_default_encoding"]
    output = subprocess.check_output([sys.executable, *strict, "-c", program], text=True)
    assert output.strip() == ascii(["--report=données.json", "x"])


def test_flagfile_that_includes_itself_is_rejected(cli):
    Path("loop").write_text("--flagfile=loop")
    assert "includes itself" in cli("noise", "a.npy", "--flagfile=loop")[1][0]


@pytest.mark.parametrize("flag", ["--report=flags.png", "--output=flags.png"])
def test_flagfile_is_never_overwritten(cli, flag):
    Path("flags.png").write_text("--seed=1")
    status, lines = cli("noise", "a.npy", "--flagfile=flags.png", flag, "--overwrite")
    assert (status, len(lines)) == (1, 1)
    assert "is an input" in lines[0]
    assert Path("flags.png").read_text() == "--seed=1"
