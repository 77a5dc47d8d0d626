"""The public `open_dataset` function, and the `Records` object that it returns."""

import functools
import hashlib
import operator
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from beam_pipeline.config.values import parse_byte_count, parse_location
from beam_pipeline.dataset import published
from beam_pipeline.dataset.attached_list import AttachedColumn
from beam_pipeline.errors import UsageError
from beam_pipeline.reading import batches
from beam_pipeline.reading.assembly import ROWS_IN_A_CHUNK
from beam_pipeline.reading.batches import Batches
from beam_pipeline.reading.cache import PageCache
from beam_pipeline.reading.examples import Preparation
from beam_pipeline.reading.feed import Feed, read_records
from beam_pipeline.reading.rows import RowMaker
from beam_pipeline.reading.source import Folders, RecordSource, as_array
from beam_pipeline.reading.stored import StoredSet


def open_dataset(
    folder: Folders,
    split: str | Sequence[str] = "train",
    image_size: int | str | tuple[int, int] | None = None,
    *,
    where: str | None = None,
    fields: Sequence[str] | None = None,
    channels: int | None = None,
    fit: str | None = None,
    crop_fraction: float = 1.0,
    box_format: str | None = None,
    pad_objects: bool = True,
    transform: Callable[..., Any] | None = None,
) -> "Records":
    """Opens a data set, so that its records can be read by number, by id or in batches.

    PyTorch's `DataLoader` and Grain accept the result as it is, and its `batches` method feeds
    any other training loop. Neither Beam nor TensorFlow is needed. Opening checks that every shard
    exists with the right size, and reads the index of the records. Images are decoded only when
    they are asked for. docs/reading.md has an example for each framework.

    Args:
        folder: The data set's local folder or bucket address. To read several data sets as one,
            pass a list of folders, or a dict that maps each folder to its share of the training
            batches. The result then has the fields that all of them have, the image size of the
            first, and their classes joined by name.
        split: The name of a split, such as "train", "validation", "test" or "fold0", or a list of
            names. Records are numbered in the order of the list. A slice, as in "train[:10%]" or
            "train[1000:2000]", takes a random share that the data set's seed fixes.
        image_size: The size to return images at: 224, "320x240" or (width, height). Images are
            resized from the smallest stored size that covers this size, or else from the largest.
            None returns the first stored size.
        where: A SQL condition on the manifest's columns and the attached ones, such as "score > 5".
            Only the records for which it is true are read. It applies after any slice.
            docs/views.md has examples.
        fields: The names of the fields to read, from the list in `Records`, or of any columns.
            None reads the fields of that list that the data set has, except
            `source_id`, `source_size`, `scale` and `offset`.
        channels: The number of channels to return: 1, 3 or 4. Transparent images are flattened on
            white for 1 or 3. None keeps the stored number.
        fit: How to reach another aspect ratio: "crop", "pad" or "stretch". None pads or stretches
            if the conversion did. Otherwise it pads data with boxes, masks or keypoints, and crops
            other data.
        crop_fraction: The share of each side to keep, around the centre, of what `fit` would show.
            With 0.875 and a size of 224, this is the usual evaluation crop: the shorter side is
            resized to 256, and the central 224 pixels are kept. Batches that are augmented with
            "crop" or "resized_crop" ignore it.
        box_format: What a box's four numbers are: "xyxy" (torchvision's form, and albumentations'
            "pascal_voc"), "xywh" (COCO's), "cxcywh" or "yxyx". They count the returned image's
            pixels, or with "rel_" in front they run from 0 to 1. Keypoints get the same unit and
            the same order of x and y. None is "rel_yxyx".
        pad_objects: Whether every image has the same number of boxes, masks and other values of
            objects. False gives each image only its own objects, without any that a crop has lost.
            In a batch, such a field then holds an array for each image.
        transform: A function that takes one record's dict, after any augmentation, and returns
            the value to use instead. It must return a dict if you use `batches`, and it must be
            picklable if PyTorch or Grain spawn worker processes. If it needs a second argument, it
            gets a `numpy.random.Generator`. In `batches`, that is seeded by `seed` and the row's
            position, so the transform resumes exactly. For an item, it is seeded afresh.

    Returns:
        A `Records` object. Each of its items is a dict of numpy values, or what `transform` makes
        of that dict.

    Raises:
        ShardwrightError: An argument or the condition is invalid, the folder is not a data set or
            cannot be read, the data set lacks the split or a field, an attached column lacks a
            value that is needed, or a shard is missing or has the wrong size.

    Example:
        >>> from beam_pipeline import open_dataset
        >>> records = open_dataset("records", "train")
        >>> len(records), records.classes
        (12, ['cats', 'dogs'])
        >>> item = records[0]
        >>> sorted(item)
        ['id', 'image', 'label']
        >>> item["image"].shape, item["image"].dtype.name
        ((32, 32, 3), 'uint8')

        Read two splits as small grey images, and turn each item into a pair:

        >>> pairs = open_dataset(
        ...     "records",
        ...     ["train", "validation"],
        ...     image_size=16,
        ...     channels=1,
        ...     transform=lambda item: (item["image"], int(item["label"])),
        ... )
        >>> image, label = pairs["dogs/000.jpg"]
        >>> len(pairs), image.shape, label
        (15, (16, 16, 1), 1)

        Read a view, with a column of the manifest:

        >>> dogs = open_dataset("records", where="'dogs' IN labels", fields=["source_format"])
        >>> len(dogs), dogs[0]
        (4, {'source_format': 'JPEG'})
    """
    folders = _absolute(folder)
    options = _Options(
        folders=folders,
        image_size=image_size,
        fields=fields,
        channels=channels,
        fit=fit,
        crop_fraction=crop_fraction,
        box_format=box_format,
        pad_objects=pad_objects,
        transform=transform,
    )
    records = Records(RecordSource(folders, split, image_size, where=where), options)
    for stored in records._source.sets:
        stored.check_older_shards()
    return records


def _absolute(folders: Any) -> Folders:
    """Returns a folder, a list of them or a dict keyed by them, with local paths made absolute.

    A worker process may have another working directory.
    """
    if isinstance(folders, str | os.PathLike):
        return _parse_folder(folders)
    paths = [_parse_folder(folder) for folder in folders]
    if hasattr(folders, "values"):
        return dict(zip(paths, folders.values(), strict=True))
    return paths


def _parse_folder(path: Any) -> str:
    try:
        return parse_location(path)
    except ValueError as error:
        raise UsageError(f"{path!r} cannot be read: {error}.") from None


class _Options(NamedTuple):
    """The arguments of `open_dataset` that do not choose records."""

    folders: Folders
    image_size: int | str | tuple[int, int] | None
    fields: Sequence[str] | None
    channels: int | None
    fit: str | None
    crop_fraction: float
    box_format: str | None
    pad_objects: bool
    transform: Callable[..., Any] | None


class Records:
    """The records of an opened data set, which `open_dataset` returns.

    `records[7]` reads a record by its number, and `records["cats/1.jpg"]` by its id. `len(records)`
    counts the records, `"cats/1.jpg" in records` tests for an id, and iterating reads all records
    in order. `records[10:20]` is a view, which is a `Records` too. From a bucket each item costs
    one request, so `batches` is far cheaper there.

    The object holds no open file, so threads and forked processes can share it. It can also be
    pickled, if the transform can. Reading raises a `ShardwrightError` if a record is damaged or the
    data set has been replaced since it was opened.

    Each item is a dict with those of these fields that were asked for. N is the largest number of
    objects in one image, and coordinates run from 0 to 1, unless `pad_objects` or `box_format` say
    otherwise.

    - `image`: uint8 [height, width, channels]. A feature set has `features` instead.
    - `label`: an int32 index in `classes`, or -1 for no label. In a multi-label data set it is an
      array with a 0 or a 1 for each class.
    - `target`: a float32, or NaN for none, in a data set that has a `--target_column`.
    - `id`: the image's id, as a string.
    - `boxes`: [N, 4] of ymin, xmin, ymax, xmax, padded with 0.
    - `box_labels`: [N] indices in `classes`, padded with -1.
    - `is_crowd`, `difficult`, `area`: [N]. The area is in pixels.
    - `masks`: [N, height, width] of 0 and 1.
    - `class_mask`: [height, width], with 255 for no class.
    - `keypoints`: [N, points, 3] of y, x and visibility.
    - `captions`: a list of strings, padded with "".
    - `source_id`: the number that the input gave the image.
    - `source_size`, `scale`, `offset`: (x, y) pairs that give the source image's size and map its
      pixels to the returned image's. They ignore flips and turns.
    - Any column of the manifest: an int64, a float64 or a string. A missing number is NaN, so an
      integer column with gaps is float64. A missing text is "".
    - Any attached column: a number, a string or an array, of the type that it was attached with.

    Attributes:
        classes: The class names. A record's `label` is an index in this list.
        class_weights: A loss weight for each label, which makes every class count equally in
            training. An image has the weight 1 on average.
        ids: The id of each record, in the order of the record numbers.
        version: A short hash of the data set's contents, to log with a model.

    Example:
        >>> from beam_pipeline import open_dataset
        >>> records = open_dataset("records", ["train", "validation"])
        >>> "cats/000.jpg" in records
        True
        >>> records.classes[records["cats/000.jpg"]["label"]]
        'cats'
        >>> records.class_weights
        {0: 0.75, 1: 1.5}
        >>> sum(1 for item in records if item["label"] == 1)
        5
    """

    classes: list[str]

    def __init__(self, source: RecordSource, options: _Options) -> None:
        self._options = options
        # Each preparation starts from these, and may choose a larger stored size.
        self._uncropped = source
        self._field_names = source.choose_fields(options.fields)
        if options.fields is None:
            self._field_names += source.choose_fields(["id"])
        preparation = self._preparation(augment=())
        self._item_maker = RowMaker(preparation, options.transform)
        self._source = preparation.source
        for stored in self._source.sets:
            _ = stored.offsets  # Reads the index once, before any worker needs it.
        self.classes = source.vocabulary.classes

    def _preparation(self, augment: Any) -> Preparation:
        """Returns a `Preparation` with these records' options, and `augment`."""
        options = self._options
        return Preparation(
            self._uncropped,
            self._field_names,
            options.channels,
            options.fit,
            augment,
            options.crop_fraction,
            box_format=options.box_format,
            pad_objects=options.pad_objects,
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles only the arguments, a view's numbers, and each data set's state."""
        source = self._source
        set_states = [
            (stored.digest, set(stored.checked), stored.stats.attached) for stored in source.sets
        ]
        return _reopen, (self._options, source.splits, source.numbers, set_states)

    def __repr__(self) -> str:
        """Describes the contents without their location.

        Grain compares this text when it restores a checkpoint, and the data may have been moved.
        """
        source = self._source
        splits = "+".join(source.splits)
        if source.is_view:
            numbers = as_array(source.numbers).astype("<i8").tobytes()
            splits = f"view {hashlib.sha256(numbers).hexdigest()[:8]} of {splits}"
        versions = "+".join(f"{stored.digest} at {stored.size}" for stored in source.sets)
        return f"<{len(self):,} records of {splits}, version {versions}>"

    @functools.cached_property
    def class_weights(self) -> dict[int, float]:
        """Returns a loss weight for each label, which makes every class count equally in training.

        Example:
            >>> from beam_pipeline import open_dataset
            >>> open_dataset("records", "train").class_weights
            {0: 0.75, 1: 1.5}
        """
        return self._source.class_weights()

    @functools.cached_property
    def version(self) -> str:
        """Returns a short hash of the data set's contents, which is the same for all of its views.

        It covers the attached columns too. The versions of several data sets are joined by "+". If
        an earlier release wrote the data set, the first use reads all of its shards.

        Example:
            >>> from beam_pipeline import open_dataset
            >>> open_dataset("records", "train[:50%]").version == open_dataset("records").version
            True
        """
        from beam_pipeline.dataset.version import with_attached

        return "+".join(
            with_attached(stored.version, stored.stats, stored.stats.attached)
            for stored in self._source.sets
        )

    def __len__(self) -> int:
        """Returns the number of records."""
        return self._source.count

    def __iter__(self) -> Iterator[Any]:
        """Returns an iterator over all items, in the order of their numbers."""
        return batches.ErrorKeepingIterator(self._in_order())

    def _in_order(self) -> Iterator[Any]:
        for start in range(0, len(self), ROWS_IN_A_CHUNK):
            numbers = range(len(self))[start : start + ROWS_IN_A_CHUNK]
            yield from self.__getitems__(numbers)

    def __contains__(self, image_id: object) -> bool:
        """Returns whether a record has this id."""
        return image_id in self._number_by_id

    def __getitem__(self, key: int | str | slice) -> Any:
        """Reads and decodes one record, or returns a view of several.

        Args:
            key: The record's number or its id, or a slice of numbers. A negative number counts
                from the end.

        Returns:
            The record's dict of fields, or what the transform makes of that dict. A slice gives a
            `Records`, and reads no record.

        Raises:
            IndexError: The number is out of range.
            KeyError: No record has the id.
            ShardwrightError: The record is damaged or cannot be read.
        """
        if isinstance(key, slice):
            source = self._uncropped
            return Records(source.view(source.numbers[key]), self._options)
        return self.__getitems__([key])[0]

    def __getitems__(self, keys: Sequence[int | str]) -> list[Any]:
        """Reads and decodes several records, and returns them in the order of `keys`.

        PyTorch calls this with a whole batch, so that the requests to a bucket can overlap.
        """
        numbers = np.array([self._source.numbers[self._index(key)] for key in keys], np.int64)
        return self._item_maker.items(read_records(self._source, numbers))

    def _index(self, key: Any) -> int:
        """Returns the place among these records, from 0 up, for an id or a number."""
        if isinstance(key, str):
            number = self._number_by_id.get(key)
            if number is None:
                splits = ", ".join(self._source.splits)
                if self._source.is_view:
                    splits = f"this view of {splits}"
                raise KeyError(f"{self._source.name} has no image {key!r} in {splits}")
            return number
        number = operator.index(key)
        count = len(self)
        if not -count <= number < count:
            raise IndexError(f"There is no record {number:,}. The data set has {count:,} records.")
        return number % count

    @functools.cached_property
    def ids(self) -> list[str]:
        """Returns the id of each record, in the order of the record numbers.

        The first use reads the ids from the manifest, or from the shards if there is no manifest.

        Example:
            >>> from beam_pipeline import open_dataset
            >>> records = open_dataset("records", ["train", "validation"])
            >>> sorted(records.ids)[:2]
            ['cats/000.jpg', 'cats/001.jpg']
            >>> records[3]["id"] == records.ids[3]
            True
        """
        return self._source.table(["id"])["id"].to_pylist()

    @functools.cached_property
    def _number_by_id(self) -> dict[object, int]:
        # The dict is filled backwards, so the first data set wins if several have the same id.
        return dict(zip(self.ids[::-1], range(len(self))[::-1], strict=True))

    def batches(
        self,
        batch_size: int,
        *,
        seed: int = 0,
        host: int = 0,
        hosts: int = 1,
        start_step: int = 0,
        training: bool | None = None,
        augment: str | Sequence[str] | Mapping[str, Any] = (),
        balance: bool = False,
        pad: bool = True,
        threads: int | None = None,
        workers: int | None = None,
        cache: str | os.PathLike[str] | None = None,
        cache_size: int | str = "10GB",
    ) -> Batches:
        """Returns an iterator over this host's batches, each a dict of numpy arrays.

        Training batches are shuffled and never end. A training batch and its augmentation depend
        only on the seed, the step and `batch_size * hosts`, so a run can be resumed exactly, even
        on another number of hosts. Evaluation batches give each record once, in order.
        `training.load` gives the same rows. Threads read and decode ahead of the consumer.

        Args:
            batch_size: The number of images in a batch on this host.
            seed: The seed of the order and of the augmentation.
            host: This host's number, from 0 to `hosts - 1`.
            hosts: The number of hosts that share the data.
            start_step: The number of batches to skip. They are not read. To resume a run, pass the
                `step` of its iterator. A `transform` resumes if it draws from its generator.
            training: True shuffles and repeats for ever. False gives each host one consecutive
                part of the records. None means True, unless a split is "validation" or "test".
            augment: Any of "resized_crop", "crop", "turn", "flip_vertical", "flip", "brightness",
                "randaugment", "color_jitter", "erase", "mixup" and "cutmix", as a list or separated
                by commas. They apply in that order. A dict gives parameters, as in
                `{"resized_crop": {"scale": (0.35, 1)}, "flip": {}}`. Boxes, masks and keypoints
                move with the image. "mixup" and "cutmix" make `label` a row of class shares, and
                need an even `batch_size`. docs/augmentation.md describes each one.
            balance: Whether to draw each image label equally often, and no unlabelled image. It is
                for training only. Data sets that were given shares keep them, and each is balanced
                by itself. Each record then costs a read of its own.
            pad: Whether to fill up the end of an evaluation with blank rows, so that all hosts
                have the same shapes and the same number of steps. Each batch then has a `valid`
                field, which is false for those rows.
            threads: The number of threads that decode if there are no workers. None uses all cores.
            workers: The number of processes that decode. 0 uses threads only. None chooses by the
                machine, and uses threads if you give `threads` or a transform that takes no
                generator. The batches are the same either way; see docs/feeding.md.
            cache: A local folder in which to keep what is read from a bucket. None keeps nothing.
            cache_size: The cache's limit, in bytes or as text such as "10GB". A full cache drops
                other data sets first, and then stops growing. Each process counts by itself.

        Returns:
            A `Batches` iterator. A batch has the fields of an item, stacked along a first axis.

        Raises:
            ShardwrightError: An argument is invalid, the images differ in size and `open_dataset`
                got no `image_size`, `balance` finds no label, a view is empty, or training has more
                hosts than images. The iterator raises this error too, as for a damaged record.

        Example:
            >>> from beam_pipeline import open_dataset
            >>> records = open_dataset("records", "train")
            >>> batches = records.batches(4, augment="flip,crop", seed=1)
            >>> batch = next(batches)
            >>> batch["image"].shape, batch["label"].shape
            ((4, 32, 32, 3), (4,))

            An evaluation ends, and `valid` marks the padding of its last batch:

            >>> validation = open_dataset("records", "validation")
            >>> [batch["valid"].tolist() for batch in validation.batches(2)]
            [[True, True], [True, False]]
        """
        preparation = self._preparation(augment)
        source = preparation.source
        # A transform may give the images one shape itself.
        if self._options.transform is None:
            preparation.check_one_shape()
        if training is None:
            training = not source.is_held_out
        feed = Feed(source, batch_size, training, seed, host, hosts, start_step, balance)
        read = _open_cache(cache, cache_size, source).read if cache else StoredSet.read
        rows = RowMaker(preparation, self._options.transform)
        return batches.open_batches(
            feed, rows, pad=pad, threads=threads, workers=workers, read=read
        )


def _open_cache(folder: Any, size: int | str, source: RecordSource) -> PageCache:
    try:
        return PageCache(_parse_folder(folder), parse_byte_count(size), source.sets)
    except ValueError as error:
        raise UsageError(f"cache_size cannot be {size!r}: {error}.") from None


def _reopen(
    options: _Options,
    splits: list[str],
    numbers: np.ndarray | range,
    set_states: list[tuple[str, set[tuple[int, str]], dict[str, AttachedColumn]]],
) -> Records:
    """Returns the unpickled `Records`, or raises an error if a data set has been replaced."""
    source = RecordSource(options.folders, splits, options.image_size)
    source.numbers = numbers
    for stored, (digest, _, attached) in zip(source.sets, set_states, strict=True):
        if stored.digest != digest:
            raise published.replaced_error(stored.folder)
        # Every process must read the same values, whatever has been attached since.
        stored.stats.attached = attached
    records = Records(source, options)
    for stored, (_, checked, _) in zip(records._source.sets, set_states, strict=True):
        stored.checked = checked
    return records
