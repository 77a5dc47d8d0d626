"""Packs the running code into a wheel for Dataflow's workers, however it was installed.

An installed package has no setup.py, and a real build would need tools and a network. The package
is pure Python, though, so its files and three short metadata files already make a wheel.
"""

import base64
import hashlib
import re
import zipfile
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

import apache_beam as beam
from apache_beam.options.pipeline_options import SetupOptions, WorkerOptions
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

import beam_pipeline

_NAME = "shardwright"
_PACKAGE = Path(beam_pipeline.__file__).parent
# Workers get this machine's versions of these libraries, because they decide the bytes of a record
# or how the graph unpickles.
_PINNED = {"apache-beam", "cykooz-resizer", "pillow", "pillow-heif", "pydantic", "simplejpeg"}
# The same holds for these, which decide what a backbone computes.
_PINNED |= {"jax", "keras", "keras-hub"}
# Workers get each of these optional libraries if this machine has it.
_OPTIONAL = ("array-record", "faiss-cpu", "obstore", "pillow-heif")
_WHEEL = f"Wheel-Version: 1.0\nGenerator: {_NAME}\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def ship(pipeline: beam.Pipeline, with_train_extra: bool = False) -> None:
    """Adds the wheel to the pipeline's --extra_packages, unless the workers have the package."""
    setup = pipeline.options.view_as(SetupOptions)
    packages = setup.extra_packages or []
    image = pipeline.options.view_as(WorkerOptions).sdk_container_image
    # With prebuilding, the image is only the base that Beam installs into.
    if image and not setup.prebuild_sdk_container_engine:
        return
    if not any(re.match(rf"{_NAME}-\d", Path(package).name) for package in packages):
        wheel = build_wheel(Path(pipeline.local_tempdir), with_train_extra)
        # The wheel comes first, because the user's own packages may depend on it.
        setup.extra_packages = [str(wheel), *packages]


def build_wheel(folder: Path, with_train_extra: bool = False) -> Path:
    """Writes a wheel of the running package into the folder, and returns its path."""
    version = beam_pipeline.__version__
    info = f"{_NAME}-{version}.dist-info"
    files = {}
    for path in sorted(_PACKAGE.rglob("*")):
        if path.is_file() and path.suffix != ".pyc" and not path.name.startswith("."):
            files[path.relative_to(_PACKAGE.parent).as_posix()] = path.read_bytes()
    header = ["Metadata-Version: 2.1", f"Name: {_NAME}", f"Version: {version}"]
    requires = [f"Requires-Dist: {each}" for each in _requirements(with_train_extra)]
    files[f"{info}/METADATA"] = "\n".join([*header, *requires, ""]).encode()
    files[f"{info}/WHEEL"] = _WHEEL.encode()
    record = [f'"{name}",sha256={_digest(data)},{len(data)}' for name, data in files.items()]
    files[f"{info}/RECORD"] = "\n".join([*record, f"{info}/RECORD,,", ""]).encode()
    wheel = folder / f"{_NAME}-{version}-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        for name, data in files.items():
            # A bare ZipInfo has a fixed date, so the same code gives the same wheel, and Beam's
            # cache can skip the upload.
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
    return wheel


def _digest(data: bytes) -> str:
    """Returns the SHA-256 of the bytes in URL-safe Base64, without padding."""
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()


def _requirements(with_train_extra: bool) -> Iterator[Requirement]:
    """Yields the wheel's requirements, with those in `_PINNED` fixed to the installed version."""
    extras = [name for name in _OPTIONAL if _installed_version(name)]
    if "obstore" in extras:
        extras.append("boto3")
    for requirement in map(Requirement, _declared_requirements(with_train_extra) + extras):
        version = _installed_version(requirement.name)
        if version and canonicalize_name(requirement.name) in _PINNED:
            requirement.specifier = Requirement(f"{requirement.name}=={version}").specifier
        yield requirement


def _declared_requirements(with_train_extra: bool) -> list[str]:
    """Returns the requirements of a conversion, and if asked also those of the extra `train`.

    A source checkout's own lists are preferred, because its installed metadata may be outdated or
    missing.
    """
    names = ["base", "convert", "train"] if with_train_extra else ["base", "convert"]
    lists = [_PACKAGE.parent / "requirements" / f"{name}.txt" for name in names]
    if all(path.is_file() for path in lists):
        lines = []
        for path in lists:
            lines += path.read_text().splitlines()
        return [line for line in lines if line and not line.startswith("#")]
    lines = metadata.requires(_NAME) or []
    if with_train_extra:
        lines = [line.removesuffix('; extra == "train"') for line in lines]
    return [line for line in lines if "extra ==" not in line]


def _installed_version(name: str) -> str | None:
    try:
        return Version(metadata.version(name)).public
    except metadata.PackageNotFoundError:
        return None
