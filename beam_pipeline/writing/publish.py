"""Completes and commits a data set. It is the last step for both images and features."""

from collections.abc import Callable, Iterable, Sequence

from beam_pipeline import storage
from beam_pipeline.curation import embeddings
from beam_pipeline.dataset import layout, side_files, version
from beam_pipeline.dataset.commits import StagedFile
from beam_pipeline.dataset.stats import Shard, Stats
from beam_pipeline.errors import DataError
from beam_pipeline.writing import carry, commit
from beam_pipeline.writing.transaction import Transaction


def publish_dataset(
    transaction: Transaction,
    staged: Iterable[Shard | StagedFile],
    describe: Callable[[list[Shard]], Stats],
    base: str | None = None,
    inputs: Sequence[str] = (),
) -> Stats:
    """Adds stats.json and the side files to the staged files, commits all, and returns the stats.

    `staged` holds every `Shard` and `StagedFile` of the run, in any order. `describe` builds the
    stats from the shards. Attached columns are carried over from the `base` of an update, from the
    data sets in the folders `inputs`, and from the one that is replaced. Raises DataError if the
    counts in the stats contradict each other.
    """
    items = list(staged)
    stats = describe([item for item in items if isinstance(item, Shard)])
    problems = stats.miscounts()
    if problems:
        raise DataError(
            f"{transaction.output} does not add up: {problems[0]}.\nRun the command again."
        )
    files = sorted((item for item in items if isinstance(item, StagedFile)), key=_file_name)
    manifest_files = [file for file in files if layout.is_manifest(file.name)]
    stats.manifest = [file.path for file in manifest_files]
    if stats.feature_map:
        # No totals are kept while features are computed, so the staged manifest gives the version.
        stats.version = version.compute_version(transaction.output, stats)
    with transaction.watching_for_conflict():
        files += carry.carry_columns(transaction, stats, base, inputs)
    _note_searched_embeddings(stats, transaction.output)
    stats.manifest = [file.name for file in manifest_files]
    contents = side_files.side_files(stats) | {layout.STATS: stats.to_json()}
    files += [transaction.stage(name, data) for name, data in contents.items()]
    commit.publish(transaction, sorted(files, key=_file_name))
    return stats


def _note_searched_embeddings(stats: Stats, output: str) -> None:
    """Records that what an update in place has left of the embeddings needs no second search."""
    column = embeddings.column_of(stats)
    if not (column and stats.base and stats.base.searched_embeddings):
        return
    if storage.real_path(stats.base.folder) == storage.real_path(output):
        stats.base.searched_embeddings = column.version


def _file_name(file: StagedFile) -> str:
    return file.name
