import itertools

import pytest
import tensorflow as tf

from beam_pipeline import convert, update
from beam_pipeline.errors import DataError
from beam_pipeline.training import load
from beam_pipeline.training.devices import connection
from tests.support.images import draw_folders


@pytest.fixture
def folder(tmp_path):
    source = draw_folders(tmp_path / "in", {"a": 10, "b": 10})
    convert(source, tmp_path / "out", image_size=8, num_shards=2)
    return tmp_path / "out"


@pytest.mark.parametrize("change", [{"class_names": "b,a"}, {"num_shards": 3}], ids=str)
@pytest.mark.parametrize("training", [True, False])
def test_a_reader_never_goes_on_into_the_next_version(folder, change, training):
    dataset = load(folder, batch_size=4, training=training, fields=["id", "label"])
    batches = iter(dataset.repeat())
    next(batches)
    update(folder, **change)
    with (
        pytest.raises(DataError, match=r"(?s)was replaced while.*--output"),
        connection._explained(),
    ):
        for batch in itertools.islice(batches, 10_000):
            assert [b"ab".index(n[0]) for n in batch["id"].numpy()] == batch[
                "label"
            ].numpy().tolist()


def test_a_folder_that_is_half_replaced(folder):
    dataset = load(folder, batch_size=4)
    (folder / "stats.json").unlink()
    with pytest.raises(tf.errors.OpError, match="was replaced while"):
        next(iter(dataset))


def test_a_new_version_elsewhere_disturbs_nothing(folder):
    dataset = load(folder, batch_size=4, training=False)
    update(folder, folder.parent / "new", append=True, num_shards=3)
    assert len(list(dataset)) == 5
