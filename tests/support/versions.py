"""What a data set's records say of each image, as TensorFlow reads them."""

from typing import NamedTuple

from beam_pipeline.dataset.published import read_stats as parsed_stats
from beam_pipeline.tools.verify import find_problems
from tests.support.images import encoded, photo
from tests.support.records import name_of, read_records, read_stats


class Stored(NamedTuple):
    split: str
    source_id: int
    picture: bytes
    labels: list


def jpeg(seed):
    return encoded(photo(seed, (24 + seed % 17, 24)))


def stored(folder):
    """Of the first size. It also holds the folder to `verify`."""
    assert find_problems(str(folder), parsed_stats(str(folder))) == []
    stats = read_stats(folder)
    return {
        name_of(record): Stored(
            split,
            int(record["image/source_id"][0]),
            record["image/encoded"][0],
            record.get("image/class/label", []),
        )
        for split in stats["splits"]
        for record in read_records(folder, split, next(iter(stats["sizes"])))
    }


def counts(changes):
    return {name: count for name, count in changes.model_dump().items() if count}
