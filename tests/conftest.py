import os

import hypothesis
import jax
import pytest

import jaxsure
from jaxsure.cli.main import main
from tests import small_model

# The tests' processes already fill the cores, and idle BLAS threads would spin on them.
os.environ["OPENBLAS_NUM_THREADS"] = "1"

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _enable_compilation_cache(pytestconfig):
    """Shares compiled programs between workers, subprocesses and runs, outside the user's cache."""
    default_directory = str(pytestconfig.cache.mkdir("compiled"))
    directory = os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", default_directory)
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    jax.config.update("jax_compilation_cache_dir", directory)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture(scope="module")
def quick_compilation():
    """For modules that compile many programs, and run each on a few pixels."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture(scope="session")
def training_images():
    return small_model.make_training_images()


@pytest.fixture(scope="session")
def model():
    """A small U-Net that was trained on `training_images`."""
    return jaxsure.load_model(small_model.PATH)


@pytest.fixture
def cli(capsys):
    """Runs a command, and returns its exit status and the lines of its standard error."""

    def run(*arguments):
        try:
            main([str(argument) for argument in arguments])
            status = 0
        except SystemExit as exit:
            status = exit.code
        return status, capsys.readouterr().err.splitlines()

    return run
