import re
from pathlib import Path

from setuptools import find_packages, setup

HERE = Path(__file__).parent
EXTRAS = ("array-record", "heic", "s3", "search", "train", "test")
VERSION = re.findall(r'__version__ = "(.+)"', (HERE / "beam_pipeline/__init__.py").read_text())[0]


def requirements(name: str) -> list[str]:
    lines = (HERE / "requirements" / f"{name}.txt").read_text().splitlines()
    return [line for line in lines if line and not line.startswith("#")]


setup(
    name="shardwright",
    version=VERSION,
    description="Images in a folder or a bucket to balanced TFRecord shards for TPU training",
    long_description=(HERE / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    # tests/test_private_apis.py checks what the upper bound protects.
    python_requires=">=3.11,<3.15",
    packages=find_packages(include=["beam_pipeline", "beam_pipeline.*"]),
    package_data={"beam_pipeline": ["py.typed"], "": ["*.html", "*.css", "*.js"]},
    install_requires=requirements("base") + requirements("convert"),
    extras_require={name: requirements(name) for name in EXTRAS},
    entry_points={"console_scripts": ["shardwright = beam_pipeline.cli:run"]},
)
