"""The graph on engines that send elements between workers over gRPC."""

import subprocess
import sys
from importlib import metadata

import pytest

import beam_pipeline
from tests.support import cloud, engines
from tests.support.images import write

JARS = f".cache/flink/*-job-server-{metadata.version('apache-beam')}.jar"
ENGINES = {
    "processes": ["--direct_running_mode=multi_processing", "--direct_num_workers=2"],
    # The job service, worker pool and translation that the Flink runner also goes through.
    "portable": ["--runner=PortableRunner", "--job_endpoint=embed", "--environment_type=LOOPBACK"],
    "flink": ["--runner=FlinkRunner", "--parallelism=2"],
}


@pytest.fixture(
    params=[
        pytest.param(name, marks=[pytest.mark.slow] * (name != "processes")) for name in ENGINES
    ]
)
def convert(request, tmp_path, monkeypatch):
    flags = ["--input", cloud.draw_photos(tmp_path / "photos"), "--output", tmp_path / "records"]
    flags += ENGINES[request.param]
    if request.param == "flink":
        if not (jar := next(cloud.CHECKOUT.glob(JARS), None)):
            pytest.skip("needs Beam's job server for Flink: run scripts/install_tools.sh")
        flags.append(f"--flink_job_server_jar={jar}")
        monkeypatch.setenv("FLINK_CONF_DIR", str(engines.write_flink_settings(tmp_path / "flink")))
    command = [sys.executable, "-m", engines.__name__, "convert", *flags]
    return lambda *more: subprocess.run(
        [*command, *more], cwd=cloud.CHECKOUT, capture_output=True, text=True, timeout=900
    )


def test_the_shards_equal_a_local_runs(convert, tmp_path):
    done = convert(*cloud.FLAGS)

    assert done.returncode == 0, done.stderr
    beam_pipeline.convert(tmp_path / "photos", tmp_path / "local", **cloud.OPTIONS)
    assert cloud.shard_bytes(tmp_path / "records") == cloud.shard_bytes(tmp_path / "local")
    remote, local = ((tmp_path / name / "stats.json").read_text() for name in ("records", "local"))
    assert remote == local


def test_a_workers_failure_is_printed_without_a_traceback(convert):
    done = convert("--max_rejected=0")

    assert done.returncode == 1
    assert "Traceback" not in done.stderr
    assert "Error: 1 of 52 images" in done.stderr
    assert "while running" not in done.stderr
    assert "raise --max_rejected" in done.stderr


@pytest.mark.slow
def test_cleaning_and_a_transform(convert, tmp_path):
    code = write(tmp_path / "flip.py", b"def flip(image, sample): return image.rotate(180)")
    first = min((tmp_path / "photos").rglob("*.jpg")).relative_to(tmp_path / "photos")
    listed = write(tmp_path / "ids.txt", f"{first}\nabsent.jpg".encode())
    options = {"transform": f"{code}:flip", "duplicates": "drop_near", "exclude": listed}
    options |= {"rename_classes": "absent=other"}
    done = convert(*cloud.FLAGS, *(f"--{name}={value}" for name, value in options.items()))

    assert done.returncode == 0, done.stderr
    beam_pipeline.convert(tmp_path / "photos", tmp_path / "local", **cloud.OPTIONS | options)
    remote, local = ((tmp_path / name / "stats.json").read_text() for name in ("records", "local"))
    assert remote == local and "absent.jpg" in remote
