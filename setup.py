from pathlib import Path

from setuptools import find_packages, setup

setup(
    name="tb_nanplugin",
    version="0.1.0",
    description="A TensorBoard plugin that shows where the first harmful NaN or Inf of a run came from",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.10",
    packages=[*find_packages(include=["tb_nanplugin*"]), "tb_nanplugin._static"],
    package_dir={"tb_nanplugin._static": "frontend/src"},
    package_data={"tb_nanplugin": ["py.typed"], "tb_nanplugin._static": ["**/*.js", "**/*.css"]},
    install_requires=[
        "cachetools>=5",
        "google-crc32c>=1.5",
        "numpy>=1.26",
        "protobuf",
        "tensorboard>=2.17",
        "tqdm",
        "werkzeug>=2.2",
    ],
    extras_require={
        "tensorflow": ["tensorflow>=2.18", "keras>=3.8"],
        "torch": ["torch>=2.6"],
        "jax": ["jax>=0.7"],
        "scan": ["h5py", "ml_dtypes", "safetensors"],
        "s3": ["s3fs"],
        "gs": ["gcsfs"],
    },
    entry_points={
        "console_scripts": ["tb-nanplugin = tb_nanplugin._surfaces.cli:main"],
        "tensorboard_plugins": ["nan = tb_nanplugin._surfaces.plugin:NanLoader"],
    },
)
