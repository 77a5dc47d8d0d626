"""The last step of every data set, of images or of features."""

from collections.abc import Callable, Iterable

from beam_pipeline.dataset import layout, side_files
from beam_pipeline.dataset.commits import StagedFile
from beam_pipeline.dataset.stats import Shard, Stats
from beam_pipeline.errors import DataError
from beam_pipeline.writing import commit
from beam_pipeline.writing.transaction import Transaction


def publish_dataset(
    transaction: Transaction,
    staged: Iterable[Shard | StagedFile],
    describe: Callable[[list[Shard]], Stats],
) -> Stats:
    """`staged` is all that the run made, in any order. `describe` gives its `stats.json`."""
    items = list(staged)
    stats = describe([item for item in items if isinstance(item, Shard)])
    if problems := stats.miscounts():
        raise DataError(
            f"{transaction.output} does not add up: {problems[0]}.\nRun the command again."
        )
    files = sorted((item for item in items if isinstance(item, StagedFile)), key=_name)
    stats.manifest = [file.name for file in files if layout.is_manifest(file.name)]
    texts = side_files.side_files(stats) | {layout.STATS: stats.to_json()}
    files += [transaction.stage(name, data) for name, data in texts.items()]
    commit.publish(transaction, sorted(files, key=_name))
    return stats


def _name(file: StagedFile) -> str:
    return file.name
