import gc
import os
import socket
import subprocess
import sys
import time
import urllib.request
import uuid
from pathlib import Path

import objsize
import pytest

# Before any Google client is imported: none may look for a metadata server.
os.environ.update(
    NO_GCE_CHECK="true", GCE_METADATA_HOST="127.0.0.1:9", GCE_METADATA_IP="127.0.0.1:9"
)
# A test that forgets its bucket fixture fails on loopback, and never reaches the real service.
os.environ["STORAGE_EMULATOR_HOST"] = "http://127.0.0.1:9"
os.environ.update(AWS_ENDPOINT_URL="http://127.0.0.1:9", AWS_EC2_METADATA_DISABLED="true")
os.environ.update(AWS_REGION="us-east-1", AWS_DEFAULT_REGION="us-east-1")
os.environ.update(AWS_ACCESS_KEY_ID="testing", AWS_SECRET_ACCESS_KEY="testing-only")
os.environ.update(HF_DATASETS_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
# Before any test module imports TensorFlow, which imports Keras and JAX.
os.environ.update(KERAS_BACKEND="jax", JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="8")
# The models are tiny, so compiling takes longer than running.
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "true"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

from beam_pipeline import stops
from tests.support.buckets import Bucket
from tests.support.fake_gcs import FakeGcs
from tests.support.s3 import S3Bucket, S3Server

# Beam measures each side input that it caches. By default that first walks through every loaded
# module, and here those include TensorFlow's thousands. A side input refers to none of them.
objsize.default_settings.exclude_modules_globals = False


def pytest_collection_finish():
    # Or every full collection walks through all of TensorFlow, which takes seconds.
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)


@pytest.fixture(autouse=True)
def scratch(tmp_path_factory, monkeypatch):
    """Where a run keeps the work files of a bucket. No test finds another's."""
    folder = tmp_path_factory.getbasetemp() / "scratch" / uuid.uuid4().hex
    monkeypatch.setenv("SHARDWRIGHT_SCRATCH", str(folder))
    return folder


@pytest.fixture(autouse=True)
def _no_command_of_another_test():
    """Parsing flags names the running command, which stops then print."""
    with stops.completing():
        yield


@pytest.fixture(scope="session")
def shared_folder(tmp_path_factory):
    """One for all of pytest's worker processes."""
    own = tmp_path_factory.getbasetemp()
    return own.parent if "PYTEST_XDIST_WORKER" in os.environ else own


@pytest.fixture(scope="session")
def real_data():
    """The folder of public data sets that CONTRIBUTING.md lists."""
    folder = os.environ.get("SHARDWRIGHT_TEST_DATA")
    if not folder:
        pytest.skip("needs real photos: set SHARDWRIGHT_TEST_DATA")
    assert Path(folder, "dogscats").is_dir(), f"SHARDWRIGHT_TEST_DATA={folder} has no data sets"
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def emulator_url():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    program = Path(sys.executable).with_name("gcp-storage-emulator")
    flags = ["start", "--host", "127.0.0.1", "--port", str(port), "--in-memory", "-q"]
    with subprocess.Popen([program, *flags], stderr=subprocess.DEVNULL) as server:
        try:
            for _ in range(600):
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


@pytest.fixture
def emulator_bucket(emulator_url, monkeypatch):
    """An empty bucket in gcp-storage-emulator."""
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", emulator_url)
    yield Bucket(f"bucket-{uuid.uuid4().hex[:8]}")
    # Each write costs it time for every object that it holds.
    urllib.request.urlopen(f"{emulator_url}/wipe").close()


@pytest.fixture
def offline_tfds(monkeypatch):
    """Keeps TensorFlow Datasets from looking for its public bucket."""
    monkeypatch.setattr("tensorflow_datasets.core.utils.gcs_utils._is_gcs_disabled", True)


@pytest.fixture
def fake_gcs(monkeypatch):
    with FakeGcs() as server:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.url)
        yield server


@pytest.fixture
def fake_bucket(fake_gcs):
    """An empty bucket in the fake, which has paging, preconditions and faults."""
    return Bucket("bucket")


@pytest.fixture
def s3_server(monkeypatch):
    with S3Server() as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        yield server


@pytest.fixture
def s3_bucket(s3_server):
    return S3Bucket(s3_server.url)


@pytest.fixture
def cli(capsys):
    """Runs a command in this process. The result has `returncode`, `stdout` and `stderr`."""
    from beam_pipeline.cli import main

    def run(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        return subprocess.CompletedProcess(arguments, status, *capsys.readouterr())

    return run


@pytest.fixture
def optimised():
    """Optimizes the compiled code, for the few networks that run longer than they compile."""
    import jax

    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture
def work(monkeypatch):
    from tests.support.work import Work

    return Work(monkeypatch)
