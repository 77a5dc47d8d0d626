"""Finds where the images of an annotation file are, by trying a few of its names."""

import itertools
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
from beam_pipeline.sources.layout.roles import Distance, Place
from beam_pipeline.sources.listing import paths
from beam_pipeline.sources.rows import AnnotationRow, extension, key_of

_NAMES_TO_TRY = 16
_MOST_FOLDERS = 24
_MOST_DROPPED = 16
# In place of a number of folders to drop: keep the file's name alone.
_ALL = -1


class NoImagesError(DataError):
    """None of the names that were tried leads to a file."""


@dataclass(frozen=True)
class PathResolver:
    """Turns the names in an annotation file into addresses."""

    folder: str
    # Ids are relative to the first of these that holds the image. `..` may not leave the first.
    roots: tuple[str, ...]
    may_climb: bool
    # How many leading folders of each name belong to the place that it was copied from.
    dropped: int = 0
    # Whether absolute names hold as they are.
    as_written: bool = False
    # The buckets in which such a name may lie outside the roots.
    buckets: tuple[str, ...] = ()
    # Whether an image may lie in any folder below `folder`.
    anywhere: bool = False
    # A name, and the file that was found for it.
    example: tuple[str, str] = field(default=("", ""), compare=False)

    def address(self, name: str) -> tuple[str, str]:
        """The address, and the part of the name that was dropped."""
        if self.as_written and (storage.is_address(name) or name.startswith("/")):
            return posixpath.normpath(name) if name[0] == "/" else name, ""
        dropped, kept = self.kept(name)
        if kept.partition("/")[0] == "..":
            return self._climb(name, kept), ""
        return storage.join(self.folder, kept), dropped

    def kept(self, name: str) -> tuple[str, str]:
        """The name, cut after the folders that are dropped."""
        parts = paths.parts(name)
        cut = len(parts) - 1 if self.dropped == _ALL else min(self.dropped, len(parts) - 1)
        return "/".join(parts[:cut]), "/".join(parts[cut:])

    def _climb(self, name: str, relative: str) -> str:
        uri = paths.resolve(self.folder, relative)
        if not (self.may_climb or paths.is_inside(uri, self.roots[0])):
            raise _OutsideRoot(f"{fields.show(name)} climbs out of {self.roots[0]}")
        return uri

    def apply(self, row: AnnotationRow, split: str | None = None) -> AnnotationRow:
        """Returns the row with its image's address, or stops if that lies outside the input."""
        try:
            uri, old_root = self.address(row.uri)
            start = paths.id_start(uri, *self.roots)
            if self.as_written and not start:
                self._check_outside(uri, row.origin)
        except _OutsideRoot as parse_error:
            raise _outside_root(f"{row.origin}, line {row.line}: {parse_error.args[0]}") from None
        return row._replace(
            uri=uri, split=split, id_start=start, old_root=old_root, anywhere=self.anywhere
        )

    def _check_outside(self, uri: str, origin: str) -> None:
        if self.may_climb or _bucket_of(uri) in self.buckets:
            return
        if storage.is_address(uri):
            raise _OutsideRoot(f"{uri!r} lies in another bucket than the file's other images")
        if storage.is_address(origin):
            raise _OutsideRoot(f"a file in a bucket names the local file {uri!r}")
        raise _OutsideRoot(f"{uri!r} lies outside {self.roots[0]}")


class _OutsideRoot(fields.ParseError):
    """A name leads to a file that the user did not give as input."""


def _outside_root(cause: str) -> stops.StopError:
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
    """`rows` are the first of one file, and `split` is the split that the file is named for."""
    options, origin = probe.options, rows[0].origin
    by_name = {row.uri: row for row in rows}
    names, origin_folder = (
        names_to_try(probe, list(by_name)),
        options.image_root or paths.parent(origin),
    )
    start = resolver_at(probe, origin_folder)
    if (
        probe.follows_addresses
        and not options.image_root
        and (example := _found_as_written(probe, origin, names))
    ):
        buckets = _usual_buckets(origin, by_name)
        return replace(start, as_written=True, buckets=buckets, example=example)
    climbing = [name for name in names if paths.parts(name)[0] == ".."]
    for name in climbing:
        if found := probe.find(*posixpath.split(paths.resolve(origin_folder, name))):
            # Unless it may climb, this refuses it.
            start.apply(by_name[name])
            return replace(start, example=(name, found))
    place = probe.roles.place(paths.parent(origin))._replace(split=split)
    folders = ranked_folders(probe, origin_folder, place, names)
    # A validation file often names some of the training images. A test file has its own.
    folders = {
        folder: far
        for folder, far in folders.items()
        if not far.splits_differ or split == VALIDATION or paths.parent(folder) != probe.root
    }
    has_splits = any(row.split for row in rows)
    if resolver := best_resolver(probe, start, folders, names, origin, has_splits):
        is_by_split = has_splits and probe.roles.place(resolver.folder).split
        if resolver.anywhere or (is_by_split and _is_bare(resolver, names)):
            return replace(resolver, folder=options.image_root or probe.root, anywhere=True)
        return resolver
    raise _no_images(probe, by_name[names[0]], start, list(folders))


def resolver_at(probe: InputProbe, origin_folder: str) -> PathResolver:
    """Returns the resolver for the annotation files in the folder `origin_folder`."""
    # A file such as YOLO's YAML may have led to that folder.
    is_foreign = not storage.is_address(origin_folder) and not paths.id_start(
        origin_folder, *_given_folders(probe)
    )
    if is_foreign and not probe.options.allow_outside_root:
        raise _outside_root(
            f"The annotations lead to {origin_folder}, which lies outside {probe.root}"
        )
    roots = probe.options.image_root or probe.root, origin_folder, *_above(origin_folder)
    return PathResolver(
        origin_folder, tuple(dict.fromkeys(roots)), probe.options.allow_outside_root
    )


def _given_folders(probe: InputProbe) -> list[str]:
    options = probe.options
    given = probe.root, *_above(probe.root), options.image_root, options.class_masks
    return [folder for folder in given if folder]


def names_to_try(probe: InputProbe, names: list[str]) -> list[str]:
    """Some from all over the file. Those that the inventory has cost no request."""
    names = [name for name in names if _key(name) in probe.folders_by_key] or names
    return names[:: -(-len(names) // _NAMES_TO_TRY)]


def _key(name: str) -> bytes:
    return key_of(posixpath.basename(name))


def _above(origin_folder: str) -> list[str]:
    kind = roles.read_name(posixpath.basename(origin_folder)).kind
    return [paths.parent(origin_folder)] if kind == roles.ANNOTATIONS else []


def ranked_folders(
    probe: InputProbe, origin_folder: str, place: Place, names: list[str], hints: Iterable[str] = ()
) -> dict[str, Distance]:
    """The folders that the names may start from, the likeliest first."""
    root = probe.options.image_root
    bases = [root] if root else [origin_folder, *_above(origin_folder), probe.root]
    holding = {folder for name in names for folder in probe.folders_by_key.get(_key(name), ())}
    unsure = {group.folder for group in probe.images if not group.is_whole}
    unsure |= {
        each for base in bases if not probe.is_listed(base) for each in folders_near(probe, base)
    }
    if any("/" in name for name in names):
        holding, unsure = _with_ancestors(probe, holding), _with_ancestors(probe, unsure)
    every = {each for each in (*holding, *unsure) if not root or paths.is_inside(each, root)}
    far = {
        each: roles.distance(place, probe.roles.place(each)) for each in {*every, *bases, *hints}
    }
    order = sorted(far, key=lambda each: (far[each], each != origin_folder, each.count("/"), each))
    sure = {*holding, *bases, *hints}
    return {each: far[each] for n, each in enumerate(order) if each in sure or n < _MOST_FOLDERS}


def _with_ancestors(probe: InputProbe, folders: set[str]) -> set[str]:
    above = {paths.parent(each) for each in folders} - folders
    above = set(filter(probe.is_listed, above))
    return folders | _with_ancestors(probe, above) if above else folders


def folders_near(probe: InputProbe, base: str, depth: int = 0) -> Iterator[str]:
    """With no listing to go by: its folders, and those in the ones for images or a split."""
    for name in probe.folders(base):
        yield (folder := storage.join(base, name))
        read = roles.read_name(name)
        if depth < 1 and (read.split or read.kind == roles.IMAGES):
            yield from folders_near(probe, folder, depth + 1)


def best_resolver(
    probe: InputProbe,
    start: PathResolver,
    folders: dict[str, Distance],
    names: list[str],
    origin: str,
    has_splits: bool = False,
) -> PathResolver | None:
    """The likeliest of the folders that hold most of the names, with as much of each as fits."""
    deepest = max(len(paths.parts(name)) - 1 for name in names)
    for dropped in [*range(min(deepest, _MOST_DROPPED)), _ALL if deepest else 0]:
        hits: dict[str, dict[str, str]] = {}
        for folder, far in folders.items():
            best = max(hits, key=lambda each: _score(hits[each]), default="")
            if best and _score(hits[best]) == (len(names), True) and far != folders[best]:
                break
            hits[folder] = _found(probe, replace(start, folder=folder, dropped=dropped), names)
        if not any(hits.values()):
            continue
        photos = [each for each in hits if hits[each] and not folders[each].holds_no_images]
        best = max(photos or hits, key=lambda each: _score(hits[each]))
        resolver = replace(start, folder=best, dropped=dropped, example=min(hits[best].items()))
        if _is_bare(resolver, names) and any(hits[f].keys() - hits[best].keys() for f in photos):
            return replace(resolver, anywhere=True)
        # The splits of the rows tell the folders of splits apart.
        is_told = has_splits and probe.roles.place(best).split
        for rival in photos if folders[best].extra and not is_told else ():
            is_as_good = folders[rival] == folders[best] and _score(hits[rival]) == _score(
                hits[best]
            )
            if rival != best and is_as_good and hits[rival].keys() == hits[best].keys():
                raise DataError(
                    f"The images that {origin} names are both in {best} and in {rival}.\n"
                    "Choose one with --image_root."
                )
        return resolver
    return None


def _is_bare(resolver: PathResolver, names: list[str]) -> bool:
    return resolver.dropped == _ALL or not any(paths.parts(name)[1:] for name in names)


def _found(probe: InputProbe, resolver: PathResolver, names: list[str]) -> dict[str, str]:
    kept = {name: resolver.kept(name)[1] for name in names}
    files = {n: probe.find(resolver.folder, kept[n]) for n in kept if not kept[n].startswith("../")}
    return {name: file for name, file in files.items() if file}


def _score(hits: dict[str, str]) -> tuple[int, bool]:
    """Of two files with the stem that a name has, the one with its extension is meant."""
    named = (name for name in hits if image_formats.has_image_name(name))
    return len(hits), all(extension(name) == extension(hits[name]) for name in named)


def _found_as_written(probe: InputProbe, origin: str, names: list[str]) -> tuple[str, str] | None:
    local = not storage.is_address(origin) or probe.options.allow_outside_root
    absolute = [name for name in names if storage.is_address(name) or (local and name[0] == "/")]
    exact = ((name, name) for name in absolute if storage.stat(name))
    close = ((name, file) for name in absolute[:4] if (file := probe.find(*posixpath.split(name))))
    try:
        return next(itertools.chain(exact, close), None)
    except StorageError as error:
        hint = f"{origin} names that place. If the images were copied, set --image_root."
        raise type(error)(f"{error.message}\n{hint}") from None


def _no_images(
    probe: InputProbe, row: AnnotationRow, origin_folder: PathResolver, folders: list[str]
) -> DataError:
    parts = paths.parts(row.uri)
    is_readable = storage.is_address(row.uri) or row.uri.startswith("/")
    tried = [row.uri] if is_readable and not probe.options.image_root else []
    is_url = "://" in row.uri and not is_readable
    tried += [
        paths.resolve(origin_folder.folder, "/".join(parts[cut:])) for cut in range(len(parts))
    ][:6]
    tried += [storage.join(folder, parts[-1]) for folder in folders[1:5]]
    return NoImagesError(
        f"The images that {row.origin} names were not found. For {fields.show(row.uri)}, the "
        "paths tried include:\n"
        + "".join(f"  {path}\n" for path in dict.fromkeys(tried))
        + f"{listing.FETCH_URLS} " * is_url
        + "Point --image_root at the folder that holds them."
    )
