import pytest

from beam_pipeline.config.training import ClassifierOptions
from beam_pipeline.errors import DataError, UsageError
from beam_pipeline.training import tpu_paths
from tests.support.images import write


def options(tpu, **more):
    paths = {"data": "gs://bucket/data", "model_dir": "gs://bucket/model"}
    return ClassifierOptions(tpu=tpu, **paths | more)


def test_a_remote_tpu_is_told_of_each_local_path():
    with pytest.raises(UsageError) as refusal:
        tpu_paths.check_reachable(options("node"), "/records", "/model")
    for text in ("--data /records", "gcloud storage cp", "--model_dir /model", "--tpu local"):
        assert text in refusal.value.message


@pytest.mark.parametrize("tpu", [None, "local"])
def test_a_tpu_vm_reads_its_own_disk(tpu):
    local = options(tpu, backbone="InceptionV3", weights="/w.h5")
    tpu_paths.check_reachable(local, "/records", "/model")
    assert tpu_paths.with_reachable_weights(local) == local


def test_local_weights_are_copied_to_the_bucket(fake_bucket, tmp_path):
    write(tmp_path / "preset/assets/config.json", b"{}")
    weights = write(tmp_path / "w.h5", b"weights")
    local = options("node", backbone=str(tmp_path / "preset"), weights=str(weights))
    moved = tpu_paths.with_reachable_weights(local)
    assert moved.backbone == "gs://bucket/model/pretrained/preset"
    assert moved.weights == "gs://bucket/model/pretrained/w.h5"
    assert fake_bucket.get("model/pretrained/w.h5") == b"weights"
    assert fake_bucket.get("model/pretrained/preset/assets/config.json") == b"{}"


@pytest.mark.parametrize("weights", ["/absent.h5", "gs://bucket/absent.h5"])
def test_absent_weights_are_named(fake_bucket, weights):
    with pytest.raises(DataError, match=f"no weights at {weights}"):
        tpu_paths.with_reachable_weights(options("node", backbone="InceptionV3", weights=weights))
