"""Finds where the images of an annotation file are, by trying a few of the names in the file."""

import itertools
import math
import posixpath
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from beam_pipeline import stops, storage
from beam_pipeline.errors import DataError, StorageError
from beam_pipeline.sample import image_formats
from beam_pipeline.sample.split_names import VALIDATION
from beam_pipeline.sources import listing
from beam_pipeline.sources.formats.parsing import fields
from beam_pipeline.sources.layout import roles
from beam_pipeline.sources.layout.probe import InputProbe
from beam_pipeline.sources.layout.roles import Distance, ParsedPath
from beam_pipeline.sources.listing import paths
from beam_pipeline.sources.rows import AnnotationRow, extension, key_of, stem

# These bound the search, and with it the number of requests.
_NAMES_TO_TRY = 16
_ADDRESSES_TO_SEARCH_FOR = 4
_MOST_FOLDERS = 24
_MOST_DROPPED = 16
# As a number of leading folders to drop, this keeps only the file's name.
_DROP_ALL = -1
# These bound the list of paths in the error for images that were not found.
_MOST_PATHS_SHOWN = 6
_MOST_FOLDERS_SHOWN = 5


class NoImagesError(DataError):
    """None of the image names that were tried leads to a file."""


@dataclass(frozen=True)
class PathResolver:
    """A rule that turns the image names in an annotation file into addresses."""

    # The folder that relative names start from.
    folder: str
    # Ids are relative to the first of these that holds the image. `..` may not leave the first.
    roots: tuple[str, ...]
    # Whether --allow_outside_root lets names lead out of the roots.
    may_leave_root: bool
    # How many leading folders of each name are dropped, because the data has since been moved.
    dropped: int = 0
    # Whether absolute names are used as they are.
    as_written: bool = False
    # The buckets in which an absolute name may lie outside the roots.
    buckets: tuple[str, ...] = ()
    # Whether an image may lie in any folder below `folder`.
    anywhere: bool = False
    # Names that are numbers get leading zeros up to this many digits, as their files have.
    digits: int = 0
    # A name, and the file that was found for it.
    example: tuple[str, str] = field(default=("", ""), compare=False)

    def address(self, name: str) -> tuple[str, str]:
        """Returns the address that a name stands for, and the leading folders that were dropped."""
        if self.digits:
            name = _with_zeros(name, self.digits)
        if self.as_written and (storage.is_address(name) or name.startswith("/")):
            if name[0] == "/":
                return posixpath.normpath(name), ""
            return name, ""
        dropped, kept = self.split_name(name)
        if kept.partition("/")[0] == "..":
            return self._resolve_upwards(name, kept), ""
        return storage.join(self.folder, kept), dropped

    def split_name(self, name: str) -> tuple[str, str]:
        """Returns the leading folders of a name that are dropped, and the rest that is kept."""
        parts = paths.parts(name)
        cut = len(parts) - 1
        if self.dropped != _DROP_ALL:
            cut = min(self.dropped, cut)
        return "/".join(parts[:cut]), "/".join(parts[cut:])

    def _resolve_upwards(self, name: str, relative: str) -> str:
        uri = paths.resolve(self.folder, relative)
        if not (self.may_leave_root or paths.is_inside(uri, self.roots[0])):
            raise _OutsideRoot(f"{fields.show(name)} climbs out of {self.roots[0]}")
        return uri

    def apply(self, row: AnnotationRow, split: str | None = None) -> AnnotationRow:
        """Returns the row with its image's address and with `split`.

        Stops if the address lies outside the input, unless that is allowed.
        """
        try:
            uri, old_root = self.address(row.uri)
            start = paths.id_start(uri, *self.roots)
            if self.as_written and not start:
                self._check_outside(uri, row.origin)
        except _OutsideRoot as error:
            raise _outside_root(f"{row.origin}, line {row.line}: {error.args[0]}") from None
        return row._replace(
            uri=uri, split=split, id_start=start, old_root=old_root, anywhere=self.anywhere
        )

    def _check_outside(self, uri: str, origin: str) -> None:
        """Raises `_OutsideRoot` for a file outside the roots, unless that is allowed.

        It is allowed with `may_leave_root`, and for a file in one of the `buckets`.
        """
        if self.may_leave_root or _bucket_of(uri) in self.buckets:
            return
        if storage.is_address(uri):
            raise _OutsideRoot(f"{uri!r} lies in another bucket than the file's other images")
        if storage.is_address(origin):
            raise _OutsideRoot(f"a file in a bucket names the local file {uri!r}")
        raise _OutsideRoot(f"{uri!r} lies outside {self.roots[0]}")


class _OutsideRoot(fields.ParseError):
    """A name leads to a file that the user did not give as input."""


def _outside_root(cause: str) -> stops.StopError:
    """Returns the stop for an image outside the input, which offers --allow_outside_root."""
    return stops.stop(
        f"{cause}.",
        stops.Way(
            "If you trust the annotations, add --allow_outside_root", {"allow_outside_root": "true"}
        ),
        advice="That publishes such images with their whole paths as ids. If all images lie in "
        "one folder, --image_root names it, and the ids start there.",
    )


def _bucket_of(name: str) -> str:
    """Returns `gs://bucket` for an address, and an empty string for any other name."""
    if not storage.is_address(name):
        return ""
    return "/".join(name.split("/")[:3])


def _usual_buckets(origin: str, names: Iterable[str]) -> tuple[str, ...]:
    """Returns the buckets that a file may name freely.

    AutoML and Vertex files name every image by its address, often far from the file itself. Such a
    file may name the bucket of most of its images, and its own. A file that names most images by
    other paths has no reason to reach into a bucket.
    """
    [(commonest, _)] = Counter(map(_bucket_of, names)).most_common(1)
    if not commonest:
        return ()
    return commonest, _bucket_of(origin) or commonest


def find_resolver(probe: InputProbe, rows: list[AnnotationRow], split: str | None) -> PathResolver:
    """Returns the resolver under which the names in an annotation file lead to images.

    `rows` are the file's first rows, and `split` is the split that the file is named for. Raises
    NoImagesError if the names lead to no image.
    """
    return _resolver_with_zeros(probe, rows, split) or _resolver_for_names(probe, rows, split)


def _resolver_with_zeros(
    probe: InputProbe, rows: list[AnnotationRow], split: str | None
) -> PathResolver | None:
    """Returns the resolver for numbers that lack their files' leading zeros, as 1 for `001.bmp`.

    Returns None if such a number leads to an image as it is, or with two amounts of zeros.
    """
    numbered = [row for row in rows if _number_in(row.uri)]
    if not numbered:
        return None
    resolvers = []
    for digits in _digits_of_files(probe, rows[0].origin):
        short = [row for row in numbered if len(_number_in(row.uri)) < digits]
        if not short or _try_names(probe, short, split):
            continue
        padded = [row._replace(uri=_with_zeros(row.uri, digits)) for row in short]
        resolver = _try_names(probe, padded, split)
        if resolver:
            resolvers.append(replace(resolver, digits=digits))
    if len(resolvers) > 1:
        resolvers = [
            resolver
            for resolver in resolvers
            if split and probe.roles.parse_path(resolver.folder).split == split
        ]
    return resolvers[0] if len(resolvers) == 1 else None


def _digits_of_files(probe: InputProbe, origin: str) -> list[int]:
    """Returns the lengths to which folders pad the numbers in all of their images' names."""
    folders = {group.folder for group in probe.images}
    base = probe.options.image_root or paths.parent(origin)
    if not probe.is_listed(base):
        folders.update([base], itertools.islice(folders_near(probe, base), _MOST_FOLDERS))
    lengths = set()
    for folder in folders:
        names = filter(image_formats.has_image_name, probe.file_names(folder))
        numbers = list(filter(None, map(_number_in, names)))
        padded_lengths = {len(number) for number in numbers if number[0] == "0"}
        if padded_lengths and padded_lengths == {min(map(len, numbers))}:
            lengths |= padded_lengths
    return sorted(lengths)


def _number_in(name: str) -> str:
    """Returns the stem of a file's name if it is a number, and else an empty string."""
    number = stem(name.rpartition("/")[2])
    return number if number.isdecimal() else ""


def _with_zeros(name: str, digits: int) -> str:
    number = _number_in(name)
    if not number:
        return name
    folder, slash, file_name = name.rpartition("/")
    return folder + slash + "0" * (digits - len(number)) + file_name


def _try_names(
    probe: InputProbe, rows: list[AnnotationRow], split: str | None
) -> PathResolver | None:
    try:
        return _resolver_for_names(probe, rows, split)
    except NoImagesError:
        return None


def _resolver_for_names(
    probe: InputProbe, rows: list[AnnotationRow], split: str | None
) -> PathResolver:
    """Returns the resolver for the names as they are spelled, or raises NoImagesError.

    Absolute names are tried first, then names that start with `..`, and then each likely folder.
    """
    options = probe.options
    origin = rows[0].origin
    row_by_name = {row.uri: row for row in rows}
    names = names_to_try(probe, list(row_by_name))
    origin_folder = options.image_root or paths.parent(origin)
    start = resolver_at(probe, origin_folder)

    if probe.follows_addresses and not options.image_root:
        example = _find_as_written(probe, origin, names)
        if example:
            buckets = _usual_buckets(origin, row_by_name)
            return replace(start, as_written=True, buckets=buckets, example=example)

    for name in names:
        if paths.parts(name)[0] != "..":
            continue
        image = probe.find(*posixpath.split(paths.resolve(origin_folder, name)))
        if image:
            # This stops if the name leads out of the input and that is not allowed.
            start.apply(row_by_name[name])
            return replace(start, example=(name, image))

    folders = _folders_for_file(probe, origin, origin_folder, split, names)
    has_splits = any(row.split for row in rows)
    resolver = best_resolver(probe, start, folders, names, origin, has_splits)
    if not resolver:
        raise _no_images(probe, row_by_name[names[0]], start, list(folders))
    is_in_split_folder = has_splits and probe.roles.parse_path(resolver.folder).split
    if resolver.anywhere or (is_in_split_folder and _uses_bare_names(resolver, names)):
        return replace(resolver, folder=options.image_root or probe.root, anywhere=True)
    return resolver


def _folders_for_file(
    probe: InputProbe, origin: str, origin_folder: str, split: str | None, names: list[str]
) -> dict[str, Distance]:
    """Returns the `ranked_folders` for an annotation file, without other splits' top folders."""
    origin_path = probe.roles.parse_path(paths.parent(origin))._replace(split=split)
    folders = {}
    for folder, distance in ranked_folders(probe, origin_folder, origin_path, names).items():
        # A validation file often names some of the training images. A test file has its own.
        if distance.splits_differ and split != VALIDATION and paths.parent(folder) == probe.root:
            continue
        folders[folder] = distance
    return folders


def resolver_at(probe: InputProbe, origin_folder: str) -> PathResolver:
    """Returns a resolver that takes names as relative to `origin_folder`.

    Stops if that is a local folder outside the input, unless --allow_outside_root is given. A file
    such as YOLO's YAML may have led to such a folder.
    """
    options = probe.options
    is_local = not storage.is_address(origin_folder)
    is_outside = is_local and not paths.id_start(origin_folder, *_given_folders(probe))
    if is_outside and not options.allow_outside_root:
        raise _outside_root(
            f"The annotations lead to {origin_folder}, which lies outside {probe.root}"
        )
    roots = [options.image_root or probe.root, origin_folder, *_data_set_above(origin_folder)]
    return PathResolver(origin_folder, tuple(dict.fromkeys(roots)), options.allow_outside_root)


def _given_folders(probe: InputProbe) -> list[str]:
    options = probe.options
    given = [probe.root, *_data_set_above(probe.root), options.image_root, options.class_masks]
    return [folder for folder in given if folder]


def names_to_try(probe: InputProbe, names: list[str]) -> list[str]:
    """Returns a small sample of the names, spread evenly over the list.

    Names that the inventory already knows are preferred, because trying them costs no request.
    """
    known = [name for name in names if _name_key(name) in probe.folders_by_key]
    candidates = known or names
    step = math.ceil(len(candidates) / _NAMES_TO_TRY)
    return candidates[::step]


def _name_key(name: str) -> bytes:
    return key_of(posixpath.basename(name))


def _data_set_above(folder: str) -> list[str]:
    """Returns a list with the parent of a folder such as `annotations`, or [] for any other."""
    if roles.read_name(posixpath.basename(folder)).kind == roles.ANNOTATIONS:
        return [paths.parent(folder)]
    return []


def ranked_folders(
    probe: InputProbe,
    origin_folder: str,
    origin_path: ParsedPath,
    names: list[str],
    hints: Iterable[str] = (),
) -> dict[str, Distance]:
    """Returns the folders that the names may be relative to, the likeliest first.

    Each comes with its distance from `origin_path`, which is where the annotations lie. The
    `hints` are always included.
    """
    image_root = probe.options.image_root
    if image_root:
        bases = [image_root]
    else:
        bases = [origin_folder, *_data_set_above(origin_folder), probe.root]

    # These folders are known to hold an image with one of the names.
    matching: set[str] = set()
    for name in names:
        matching.update(probe.folders_by_key.get(_name_key(name), ()))
    # These may hold such an image, because not all of their files are known.
    unsure = {group.folder for group in probe.images if not group.is_whole}
    for base in bases:
        if not probe.is_listed(base):
            unsure.update(folders_near(probe, base))
    if any("/" in name for name in names):
        matching = _with_ancestors(probe, matching)
        unsure = _with_ancestors(probe, unsure)

    candidates = matching | unsure
    if image_root:
        candidates = {folder for folder in candidates if paths.is_inside(folder, image_root)}
    distances = {
        folder: roles.distance(origin_path, probe.roles.parse_path(folder))
        for folder in {*candidates, *bases, *hints}
    }

    def sort_key(folder: str) -> tuple[Distance, bool, int, str]:
        return distances[folder], folder != origin_folder, folder.count("/"), folder

    always_kept = {*matching, *bases, *hints}
    ranked = {}
    for rank, folder in enumerate(sorted(distances, key=sort_key)):
        if folder in always_kept or rank < _MOST_FOLDERS:
            ranked[folder] = distances[folder]
    return ranked


def _with_ancestors(probe: InputProbe, folders: set[str]) -> set[str]:
    """Returns the folders together with all listed folders above them."""
    parents = {paths.parent(folder) for folder in folders} - folders
    listed_parents = set(filter(probe.is_listed, parents))
    if not listed_parents:
        return folders
    return folders | _with_ancestors(probe, listed_parents)


def folders_near(probe: InputProbe, base: str, depth: int = 0) -> Iterator[str]:
    """Yields the folders that may hold images, for a `base` that has not been listed.

    Those are its subfolders, and the subfolders of any that is named for images or for a split.
    """
    for name in probe.folders(base):
        folder = storage.join(base, name)
        yield folder
        parsed = roles.read_name(name)
        if depth < 1 and (parsed.split or parsed.kind == roles.IMAGES):
            yield from folders_near(probe, folder, depth + 1)


def best_resolver(
    probe: InputProbe,
    start: PathResolver,
    folders: dict[str, Distance],
    names: list[str],
    origin: str,
    has_splits: bool = False,
) -> PathResolver | None:
    """Returns `start`, moved to the folder that holds most of the names, or None if none has any.

    As few leading folders as possible are dropped from the names. Among equally good `folders`,
    the first wins. `origin` is the source of the names, and `has_splits` says whether its rows
    name their splits. Raises DataError if nothing tells two folders apart.
    """
    deepest = max(len(paths.parts(name)) - 1 for name in names)
    drop_counts = list(range(min(deepest, _MOST_DROPPED)))
    drop_counts.append(_DROP_ALL if deepest else 0)
    for dropped in drop_counts:
        hits = _try_folders(probe, replace(start, dropped=dropped), folders, names)
        if not any(hits.values()):
            continue
        image_folders = [path for path in hits if hits[path] and not folders[path].holds_no_images]
        best = max(image_folders or hits, key=lambda folder: _score(hits[folder]))
        resolver = replace(start, folder=best, dropped=dropped, example=min(hits[best].items()))
        are_spread_out = any(hits[folder].keys() - hits[best].keys() for folder in image_folders)
        if are_spread_out and _uses_bare_names(resolver, names):
            return replace(resolver, anywhere=True)
        # If the rows name their splits, those tell the folders of the splits apart.
        is_settled_by_rows = has_splits and probe.roles.parse_path(best).split
        if folders[best].extra and not is_settled_by_rows:
            rivals = [path for path in image_folders if folders[path] == folders[best]]
            _check_no_tie(best, rivals, hits, origin)
        return resolver
    return None


def _try_folders(
    probe: InputProbe, resolver: PathResolver, folders: dict[str, Distance], names: list[str]
) -> dict[str, dict[str, str]]:
    """Returns, for each folder that was tried, the file that each name leads to.

    Once a folder holds all names, only the folders at the same distance are still tried.
    """
    hits: dict[str, dict[str, str]] = {}
    perfect_score = (len(names), True)
    for folder, distance in folders.items():
        best = max(hits, key=lambda tried: _score(hits[tried]), default="")
        if best and _score(hits[best]) == perfect_score and distance != folders[best]:
            break
        hits[folder] = _find_files(probe, replace(resolver, folder=folder), names)
    return hits


def _check_no_tie(
    best: str, rivals: list[str], hits: dict[str, dict[str, str]], origin: str
) -> None:
    """Raises DataError if a rival folder has the same score as `best`, and holds the same names."""
    for rival in rivals:
        if rival == best or _score(hits[rival]) != _score(hits[best]):
            continue
        if hits[rival].keys() == hits[best].keys():
            raise DataError(
                f"The images that {origin} names are both in {best} and in {rival}.\n"
                "Choose one with --image_root."
            )


def _uses_bare_names(resolver: PathResolver, names: list[str]) -> bool:
    """Tells whether the resolver is left with file names that have no folders."""
    return resolver.dropped == _DROP_ALL or all(len(paths.parts(name)) == 1 for name in names)


def _find_files(probe: InputProbe, resolver: PathResolver, names: list[str]) -> dict[str, str]:
    """Maps each name that the resolver finds a file for to that file."""
    files = {}
    for name in dict.fromkeys(names):
        _, kept = resolver.split_name(name)
        if kept.startswith("../"):
            continue
        file = probe.find(resolver.folder, kept)
        if file:
            files[name] = file
    return files


def _score(hits: dict[str, str]) -> tuple[int, bool]:
    """Returns how many names were found, and whether all were found with their own extension.

    If two files have the stem of a name, the one that also has its extension is meant.
    """
    with_extension = (name for name in hits if image_formats.has_image_name(name))
    return len(hits), all(extension(name) == extension(hits[name]) for name in with_extension)


def _find_as_written(probe: InputProbe, origin: str, names: list[str]) -> tuple[str, str] | None:
    """Returns an absolute name that leads to a file as it is, with that file, or else None."""
    may_be_local = not storage.is_address(origin) or probe.options.allow_outside_root
    absolute = [
        name for name in names if storage.is_address(name) or (may_be_local and name[0] == "/")
    ]
    try:
        for name in absolute:
            if storage.stat(name):
                return name, name
        # A name may also lack its extension, or differ from the file's in case.
        for name in absolute[:_ADDRESSES_TO_SEARCH_FOR]:
            file = probe.find(*posixpath.split(name))
            if file:
                return name, file
    except StorageError as error:
        hint = f"{origin} names that location. If the images were copied, set --image_root."
        raise type(error)(f"{error.message}\n{hint}") from None
    return None


def _no_images(
    probe: InputProbe, row: AnnotationRow, start: PathResolver, folders: list[str]
) -> DataError:
    """Returns the error for a file whose images were not found, with paths tried for one row."""
    parts = paths.parts(row.uri)
    is_readable = storage.is_address(row.uri) or row.uri.startswith("/")
    tried = []
    if is_readable and not probe.options.image_root:
        tried.append(row.uri)
    for cut in range(min(len(parts), _MOST_PATHS_SHOWN)):
        tried.append(paths.resolve(start.folder, "/".join(parts[cut:])))
    tried += [storage.join(folder, parts[-1]) for folder in folders[1:_MOST_FOLDERS_SHOWN]]
    tried_lines = "".join(f"  {path}\n" for path in dict.fromkeys(tried))

    fix = "Point --image_root at the folder that holds them."
    if "://" in row.uri and not is_readable:
        fix = f"{listing.FETCH_URLS} {fix}"
    return NoImagesError(
        f"The images that {row.origin} names were not found. For {fields.show(row.uri)}, the "
        f"paths tried include:\n{tried_lines}{fix}"
    )
