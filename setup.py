"""Packaging. The settings of the development tools are in pyproject.toml."""

from pathlib import Path

from setuptools import find_packages, setup

setup(
    name="jaxsure",
    version="0.1.0",
    description="Learn to denoise and reconstruct images from noisy data alone, by SURE.",
    long_description=(Path(__file__).parent / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.11",
    packages=find_packages(include=["jaxsure", "jaxsure.*"]),
    package_data={"jaxsure": ["py.typed", "*.pyi"]},
    install_requires=[
        "absl-py>=2.1",
        "chex>=0.1.90",
        "einops>=0.8",
        "flax>=0.12",
        "imagecodecs>=2025.3.30",
        "jax>=0.10",
        "jaxlib>=0.10",
        "lazy-loader>=0.4",
        "matplotlib>=3.9",
        "numpy>=2.0",
        "optax>=0.2.9",
        "platformdirs>=4",
        "psutil>=6",
        "pymatreader>=1.0",
        "safetensors>=0.5",
        "scikit-image>=0.25",
        "scipy>=1.14",
        "tensorflow-datasets>=4.9",
        "tifffile>=2025.3.30",
        "tqdm>=4.66",
    ],
    extras_require={
        "experiments": ["bm3d>=4", "pandas>=2.2", "tabulate>=0.9"],
        "dev": [
            "hdf5storage",
            "hypothesis",
            "import-linter",
            "mypy",
            "pandas>=2.2",
            "pytest",
            "pytest-xdist",
            "PyWavelets",
            "ruff",
            "tabulate>=0.9",
        ],
    },
    entry_points={"console_scripts": ["jaxsure = jaxsure.cli.main:main"]},
)
