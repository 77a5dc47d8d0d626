"""A local command leaves Beam's connectors out, unless the user's own code may need them."""

import subprocess
import sys

import pytest

from tests.support.images import draw_folders, write

pytestmark = pytest.mark.slow

_LIST_MODULES = """
import sys
from beam_pipeline.cli import main
status = main(sys.argv[1:])
print(*sys.modules)
sys.exit(status)
"""
_TRANSFORM = b"""
import apache_beam as beam
from apache_beam.io.filesystems import FileSystems

assert beam.io.ReadFromBigQuery and FileSystems.get_filesystem("gs://bucket/name")

def keep(image, sample):
    return image
"""


def convert(*arguments):
    command = [sys.executable, "-c", _LIST_MODULES, "convert", *arguments, "--quiet"]
    return subprocess.run(command, capture_output=True, text=True, check=True)


def test_a_local_run_imports_no_cloud_client_and_warns_of_none(tmp_path):
    result = convert(draw_folders(tmp_path / "in", {"": 3}), tmp_path / "out")
    modules = set(result.stdout.split())
    assert "apache_beam" in modules and not result.stderr
    clients = {f"google.cloud.{name}" for name in ("bigquery", "dataflow", "pubsub", "storage")}
    assert not modules & {*clients, "boto3", "pandas"}


def test_a_transform_in_a_config_file_gets_all_of_beam(tmp_path):
    code = write(tmp_path / "code.py", _TRANSFORM)
    config = write(tmp_path / "job.yaml", f"transform: {code}:keep".encode())
    convert(draw_folders(tmp_path / "in", {"": 3}), tmp_path / "out", "--config", config)
    assert (tmp_path / "out/stats.json").exists()


def test_update_reads_a_piped_config_file_once(tmp_path):
    convert(draw_folders(tmp_path / "in", {"": 3}), tmp_path / "out")
    command = [sys.executable, "-m", "beam_pipeline", "update", tmp_path / "out"]
    config = f"output: {tmp_path / 'copy'}"
    subprocess.run([*command, "--config=/dev/stdin"], input=config, text=True, check=True)
    assert (tmp_path / "copy/stats.json").exists()
