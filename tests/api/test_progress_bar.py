"""The progress bar's output."""

import re
import subprocess
import sys
import time

import numpy as np

from jaxsure.api.progress import ProgressBar
from jaxsure.training.budget import Budget


def test_abrupt_exit_under_a_progress_bar_prints_no_resource_warning():
    program = """
import os
from jaxsure.training.budget import Budget
from jaxsure.api.progress import ProgressBar
ProgressBar(Budget(steps=1), None, True).update(1, 1.0, 1.0)
os._exit(0)
"""
    errors = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    assert "step 1" in errors
    assert "leaked" not in errors


def test_remaining_time_never_exceeds_the_budget(capsys):
    with ProgressBar(Budget(seconds=5), None, True, delay_seconds=0) as bar:
        bar.update(0, 0, np.nan)
        time.sleep(0.05)
        bar.update(1, 1e-4, np.nan)
    assert re.search(r"step 1, 00:0[0-4] left", capsys.readouterr().err)
