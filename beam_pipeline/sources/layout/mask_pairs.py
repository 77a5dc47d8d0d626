"""Finds files that mirror the names of images, have their sizes, and hold only a few values.

Such files are masks, whatever they are called. Names are compared first, and only a few files
whose names mirror others are decoded.
"""

import functools
import io
import itertools
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image

from beam_pipeline import storage
from beam_pipeline.errors import StorageError
from beam_pipeline.sample import Blob
from beam_pipeline.sources.layout import roles
from beam_pipeline.sources.layout.probe import InputProbe
from beam_pipeline.sources.listing import paths
from beam_pipeline.sources.listing.inventory import IMAGE
from beam_pipeline.sources.rows import extension, stem

LOSSLESS = (".png", ".gif", ".tif", ".tiff", ".bmp")
_UNCOMPRESSED = (".tif", ".tiff", ".bmp")
# The lookahead lets matches overlap, so `a_gtFine_labelIds` has two suffixes. Letters after a
# number need no separator.
_SUFFIX = re.compile(r"(?=([-_. ]\d?[^\W\d_]\w{0,30}$|(?<=\d)[^\W\d_]{1,12}$))")
_PREFIX = re.compile(r"[^\W\d_]+[-_. ]")
# The best comes first. Cityscapes has files of colours and of instance ids beside the class masks.
_BEST_SUFFIXES = ("labeltrainids", "labelids", "mask", "seg", "segmentation", "label", "gt")
# These bound the search, and with it the numbers of requests and of decoded files.
_IMAGE_AFFIXES_TO_TRY = 3
_MASK_AFFIXES_TO_TRY = 8
_SERIES_TO_TRY = 12
_NEIGHBOURS_TO_TRY = 4
_PAIRS_TO_DECODE = 3
_MOST_REQUESTS = 48
_MOST_DECODED = 48
_MOST_BYTES = 32_000_000
_MOST_PIXELS = 32_000_000
# A larger image is judged by a part of its pixels.
_LONGEST_SIDE = 1024
# If more sibling folders than this have the same names, they are classes with numbered files.
_MOST_MIRRORS = 4
_FEW_VALUES = 64
# An icon or a digit up to this size has few values whatever it shows.
_ICON_SIDE = 32


@dataclass(frozen=True)
class Affixes:
    """The prefixes and suffixes by which the stem of a mask differs from that of its image."""

    mask_prefix: str = ""
    mask_suffix: str = ""
    image_prefix: str = ""
    image_suffix: str = ""

    def image_name(self, name: str) -> str | None:
        """Returns the image's path for a mask's path, or None if the affixes do not fit the mask.

        Both paths have no extension.
        """
        folder, mask_stem = posixpath.split(name)
        lowered = mask_stem.lower()
        if not lowered.startswith(self.mask_prefix.lower()):
            return None
        if not lowered.endswith(self.mask_suffix.lower()):
            return None
        core = mask_stem[len(self.mask_prefix) : len(mask_stem) - len(self.mask_suffix)]
        if not core and not self.image_suffix:
            return None
        return posixpath.join(folder, self.image_prefix + core + self.image_suffix)


def possible_affixes(mask_stems: list[str], image_stems: list[str]) -> Iterator[Affixes]:
    """Yields combinations of the affixes that many masks or images share, the likeliest first."""
    mask_suffixes = sorted(_common_affixes(tuple(mask_stems), _SUFFIX.findall), key=_suffix_rank)
    image_suffixes = _common_affixes(tuple(image_stems), _SUFFIX.findall)
    for image_suffix in ["", *image_suffixes[:_IMAGE_AFFIXES_TO_TRY]]:
        for mask_suffix in ["", *mask_suffixes[:_MASK_AFFIXES_TO_TRY]]:
            yield Affixes(mask_suffix=mask_suffix, image_suffix=image_suffix)

    image_prefixes = _common_affixes(tuple(image_stems), _prefixes)
    for mask_prefix in _common_affixes(tuple(mask_stems), _prefixes)[:_MASK_AFFIXES_TO_TRY]:
        for image_prefix in ["", *image_prefixes[:_IMAGE_AFFIXES_TO_TRY]]:
            if image_prefix != mask_prefix:
                yield Affixes(mask_prefix=mask_prefix, image_prefix=image_prefix)


def _prefixes(name: str) -> list[str]:
    """Returns a list with a name's first word and its separator, such as `mask_`, or else []."""
    match = _PREFIX.match(name)
    return [match[0]] if match else []


# Each folder is compared with several others.
@functools.lru_cache(maxsize=256)
def _common_affixes(
    names: tuple[str, ...], affixes_of: Callable[[str], Iterable[str]]
) -> list[str]:
    """Returns the affixes that at least a sixth of the names have, the commonest first."""
    counts = Counter(affix for name in sorted(names) for affix in affixes_of(name))
    return [affix for affix, count in counts.most_common() if 6 * count >= len(names)]


def _suffix_rank(suffix: str) -> int:
    for rank, best in enumerate(_BEST_SUFFIXES):
        if suffix.lower().endswith(best):
            return rank
    return len(_BEST_SUFFIXES)


class Pixels(NamedTuple):
    """What the pixels of one file show."""

    size: tuple[int, int]
    value_count: int
    # The distinct values if they are few, or else none. A colour is the number 0xRRGGBB.
    values: tuple[int, ...]
    # Whether the values are colours, and not grey levels or indices into a palette.
    has_colours: bool
    has_palette: bool
    is_transparent: bool
    # Whether flat areas of a few values fill most of it. Their edges may be soft.
    is_plain: bool


@functools.lru_cache(maxsize=256)
def pixels_of(file: Blob) -> Pixels | None:
    """Decodes a file and describes it, or returns None if it is too large or cannot be read."""
    if file.size > _MOST_BYTES:
        return None
    try:
        data = io.BytesIO(storage.read(file.uri))
        with Image.open(data, formats=["PNG", "GIF", "TIFF", "BMP", "JPEG", "WEBP"]) as image:
            return _describe(image) if image.width * image.height <= _MOST_PIXELS else None
    # Decoders raise anything from SyntaxError to struct.error. The run reports such a file later.
    except Exception:
        return None


def _describe(image: Image.Image) -> Pixels:
    size = image.size
    has_palette = image.mode == "P" and image.format != "GIF"
    if max(size) > _LONGEST_SIDE:
        smaller = min(image.width, _LONGEST_SIDE), min(image.height, _LONGEST_SIDE)
        image = image.resize(smaller, Image.Resampling.NEAREST)
    has_colours = is_transparent = False
    if has_palette or image.mode.startswith(("I", "F")):
        values = np.asarray(image)
    else:
        rgba = np.asarray(image.convert("RGBA")).astype(np.int32)
        has_colours = bool((rgba[..., :3] != rgba[..., :1]).any())
        is_transparent = bool(rgba[..., 3].min() < 255)
        values = rgba @ [2**16, 2**8, 1, 0] if has_colours else rgba[..., 0]

    distinct, counts = np.unique(values, return_counts=True)
    are_few = len(distinct) <= _FEW_VALUES
    flat_share = np.count_nonzero(values[:, 1:] == values[:, :-1]) / values.size
    share_of_commonest = np.sort(counts)[-8:].sum() / values.size
    return Pixels(
        size=size,
        value_count=len(distinct),
        values=tuple(map(int, distinct)) if are_few else (),
        has_colours=has_colours,
        has_palette=has_palette,
        is_transparent=is_transparent,
        is_plain=bool(flat_share > 0.5 and (are_few or share_of_commonest > 0.75)),
    )


def _is_mask_of(mask_file: Blob, image_file: Blob, is_marked: bool) -> bool:
    """Returns whether the pixels of two files are those of a mask and of its image.

    `is_marked` says that an ending or an extension sets the first file apart from the second.
    """
    mask = pixels_of(mask_file)
    if not mask or not mask.is_plain or mask.is_transparent:
        return False
    if max(mask.size) <= _ICON_SIDE and mask.value_count > 4:
        return False
    image = pixels_of(image_file)
    if not image:
        # Scans and satellite images may be too large to decode here, or have too many bands.
        return image_file.size > 4 * mask_file.size
    # An image may be stored on its side, with an EXIF orientation.
    if sorted(mask.size) != sorted(image.size):
        return False
    if not image.is_plain:
        return True
    # Both are plain, as drawings and scans on black are. The mask must be of a simpler kind.
    if image.value_count <= mask.value_count or image.is_transparent:
        return False
    is_far_simpler = mask.value_count <= 8 and image.value_count > _FEW_VALUES
    return is_marked or (not mask.has_colours and (image.has_colours or is_far_simpler))


class Masks(NamedTuple):
    """The files of one naming scheme, of which a few were found to be masks."""

    # Matches the address of each such file.
    pattern: str
    # The outermost folders that hold only these masks. There are none if they lie beside images.
    folders: tuple[str, ...]
    affixes: Affixes
    mask: Blob
    image: Blob
    # The folders whose files mirror the folder of `mask`. Change detection has two.
    image_folders: tuple[str, ...]


def find(probe: InputProbe) -> tuple[Masks, ...]:
    """Returns each kind of masks that the sample of the listing shows."""
    groups = [group for group in probe.groups if group.kind == IMAGE]
    files = tuple(file for group in groups for file in group.files)
    partial_folders = tuple(group.folder for group in groups if not group.is_whole)
    return _find(probe.root, files, partial_folders)


# Detection asks many times about one listing.
@functools.lru_cache(maxsize=1)
def _find(
    root: str, files: tuple[Blob, ...], partial_folders: tuple[str, ...]
) -> tuple[Masks, ...]:
    return tuple(_Search(root, files, partial_folders).run())


class _Pair(NamedTuple):
    mask: Blob
    image: Blob


class _Search:
    """A bounded search for masks. A series is the example files of one folder and extension."""

    def __init__(
        self, root: str, files: tuple[Blob, ...], partial_folders: tuple[str, ...]
    ) -> None:
        self._root = root
        self._partial_folders = partial_folders
        self._requests_left = _MOST_REQUESTS
        self._decodes_left = _MOST_DECODED
        self._files: defaultdict[str, list[Blob]] = defaultdict(list)
        self._series: defaultdict[tuple[str, str], list[Blob]] = defaultdict(list)
        for file in files:
            folder, _, name = file.uri.rpartition("/")
            self._files[folder].append(file)
            self._series[folder, name.rpartition(".")[2]].append(file)
        self._word_counts = Counter(word for folder in self._files for word in _words(folder))

    def run(self) -> Iterator[Masks]:
        """Yields each kind of masks. The search starts with small lossless files, as masks are."""

        def rank(series: list[Blob]) -> tuple[bool, float]:
            mean_size = sum(file.size for file in series) / len(series)
            return extension(series[0].uri) not in LOSSLESS, mean_size

        waiting = sorted(self._series.values(), key=rank)
        failures = 0
        while waiting and failures < _SERIES_TO_TRY:
            masks = self._masks_among(waiting[0])
            if not masks:
                failures += 1
                del waiting[0]
                continue
            yield masks
            is_mask = re.compile(masks.pattern).fullmatch
            for files in (*waiting, *self._files.values()):
                files[:] = [file for file in files if not is_mask(file.uri)]
            waiting = [series for series in waiting if series]

    def _masks_among(self, series: list[Blob]) -> Masks | None:
        """Returns the masks that some files of a series belong to, or None if they are none."""
        folder = posixpath.dirname(series[0].uri)
        neighbours = self._neighbours(folder)
        for image_folder in (folder, *neighbours):
            for affixes in self._affixes(series, image_folder):
                pairs = self._pairs(series, image_folder, affixes)
                if not pairs or not _masks_are_smaller(pairs):
                    continue
                mirrors = [image_folder]
                if image_folder != folder:
                    mirrors = self._mirrors(pairs[0].image, folder)
                if len(mirrors) < _MOST_MIRRORS and self._are_masks(pairs, affixes):
                    return self._generalise(pairs[0], affixes, mirrors)
        return None

    def _neighbours(self, folder: str) -> list[str]:
        """Returns the other folders of images whose paths have most in common with this one."""
        words = _words(folder)

        def rank(other: str) -> tuple[float, int]:
            # A rare name, such as that of a video, says more than one that many folders share.
            shared = sorted(1 / self._word_counts[word] for word in words & _words(other))
            return -sum(shared), -len(self._files[other])

        others = [other for other, files in self._files.items() if files and other != folder]
        return sorted(others, key=rank)[:_NEIGHBOURS_TO_TRY]

    def _affixes(self, series: list[Blob], image_folder: str) -> Iterator[Affixes]:
        """Yields the ways in which the stems of a series may differ from those in a folder."""
        mask_stems = [_stem_of(file) for file in series]
        image_stems = [_stem_of(file) for file in self._files[image_folder]]
        yield from possible_affixes(mask_stems, image_stems)
        # Each image may have a folder of its own, with names such as `img.png` and `label.png`.
        is_own_folder = series[0] in self._files[image_folder] and len(image_stems) <= 4
        for other in self._neighbours(image_folder)[:1] if is_own_folder else ():
            repeated = [name for name in map(_stem_of, self._files[other]) if name in image_stems]
            for mask, image in itertools.permutations(filter(str.isalpha, repeated), 2):
                yield Affixes(mask_suffix=mask, image_suffix=image)

    def _pairs(self, series: list[Blob], image_folder: str, affixes: Affixes) -> list[_Pair]:
        """Returns masks with the images of their names, or none if too few names mirror."""
        if affixes == Affixes() and not _share_a_stem(series, self._files[image_folder]):
            return []
        images = defaultdict(list)
        for file in self._files[image_folder]:
            images[_stem_of(file).lower()].append(file)
        names = {mask: affixes.image_name(_stem_of(mask)) for mask in series}
        wanted = {mask: name for mask, name in names.items() if name}
        pairs = []
        for mask, name in wanted.items():
            twins = [image for image in images.get(name.lower(), ()) if image != mask]
            pairs += [_Pair(mask, image) for image in twins[:1]]
        if len(pairs) >= _PAIRS_TO_DECODE or 2 * len(pairs) > min(len(wanted), len(images)):
            return pairs
        # Files of one stem are examples together, but those whose stems differ seldom are.
        is_partial = any(paths.is_inside(image_folder, path) for path in self._partial_folders)
        if is_partial and affixes != Affixes():
            return self._pairs_by_request(wanted, image_folder)
        return []

    def _pairs_by_request(self, names: dict[Blob, str], image_folder: str) -> list[_Pair]:
        """Returns a few pairs whose images are not among the examples, or none if one is missing.

        Only a name that is built like that of an example is asked for.
        """
        extensions = {
            _form(_stem_of(file)): posixpath.splitext(file.uri)[1]
            for file in self._files[image_folder]
        }
        pairs = []
        for mask, name in itertools.islice(names.items(), _PAIRS_TO_DECODE):
            path = storage.join(image_folder, name + extensions.get(_form(name), ""))
            if _form(name) not in extensions or name == _stem_of(mask) or not self._requests_left:
                return []
            self._requests_left -= 1
            try:
                entry = storage.stat(path)
            except StorageError:
                return []
            if not entry:
                return []
            pairs.append(_Pair(mask, Blob(path, entry.size, entry.version)))
        return pairs

    def _mirrors(self, image: Blob, mask_folder: str) -> list[str]:
        """Returns an image's folder, and the siblings that have its names and fit as well."""
        folder = posixpath.dirname(image.uri)
        mask_words = _words(mask_folder)
        stems = set(map(_stem_of, self._files[folder]))
        mirrors = []
        for other, files in self._files.items():
            if other == mask_folder or _words(other) & mask_words != _words(folder) & mask_words:
                continue
            is_sibling = posixpath.dirname(other) == posixpath.dirname(folder)
            if is_sibling and 2 * len(stems.intersection(map(_stem_of, files))) > len(stems):
                mirrors.append(other)
        return mirrors

    def _are_masks(self, pairs: list[_Pair], affixes: Affixes) -> bool:
        """Returns whether most of the first few pairs are a mask and its image."""
        pairs = pairs[:_PAIRS_TO_DECODE]
        misses = 0
        for mask, image in pairs:
            if not self._decodes_left:
                return False
            is_marked = bool(affixes.mask_suffix) or extension(mask.uri) != extension(image.uri)
            if not _is_mask_of(mask, image, is_marked):
                self._decodes_left -= 1
                misses += 1
            if 2 * misses >= len(pairs):
                return False
        return True

    def _generalise(self, pair: _Pair, affixes: Affixes, mirrors: list[str]) -> Masks:
        """Returns the masks that are named and placed as one mask is, in any split or class."""
        mask_folder, image_folder = (posixpath.dirname(file.uri) for file in pair)
        ending = re.escape(extension(pair.mask.uri))
        folders: set[str] = set()
        if mask_folder == image_folder:
            number = r"(?:[-_. ]?\d)?" if affixes.mask_suffix else ""
            name = f"{re.escape(affixes.mask_prefix)}[^/]*{re.escape(affixes.mask_suffix)}{number}"
            pattern = f"(?is:.*/{name}{ending})"
            # A folder with nothing but such files holds images, as a test folder of PNGs does.
            is_mask = re.compile(pattern).fullmatch
            for folder, files in self._files.items():
                if files and all(is_mask(file.uri) for file in files):
                    pattern = f"(?!{re.escape(folder)}/[^/]*$){pattern}"
        elif paths.is_inside(image_folder, mask_folder):
            pattern = f"{re.escape(mask_folder)}/[^/]*(?i:{ending})"
        else:
            top = re.compile(self._folder_pattern(mask_folder, image_folder) + "(?=/)")
            matches = (top.match(f"{folder}/") for folder in self._files)
            folders = {match[0] for match in matches if match}
            pattern = f"{top.pattern}(?s:.*)"
        return Masks(pattern, tuple(sorted(folders)), affixes, *pair, tuple(mirrors))

    def _folder_pattern(self, mask_folder: str, image_folder: str) -> str:
        """Returns an expression for the part of a folder's path that sets it apart from images.

        For `train/gt/ulm` and `train/photos/ulm`, it matches `gt` in any folder of the input.
        """
        common = paths.common_folder([f"{mask_folder}/", f"{image_folder}/"]).rstrip("/")
        own = mask_folder[len(common) + 1 :].split("/")
        others = image_folder[len(common) + 1 :].split("/")
        while len(own) > 1 and others and own[-1] == others[-1]:
            del own[-1], others[-1]
        start = re.escape(common)
        if paths.is_inside(common, self._root):
            root = self._root.rstrip("/")
            start = re.escape(root) + "/[^/]+" * common[len(root) :].count("/")
        return f"{start}/{re.escape('/'.join(own))}"


def _share_a_stem(first: list[Blob], second: list[Blob]) -> bool:
    """Returns whether any two different files of these have one stem, in any letter case."""
    files = {*first, *second}
    return len(set(map(str.lower, map(_stem_of, files)))) < len(files)


@functools.lru_cache(maxsize=2**12)
def _stem_of(file: Blob) -> str:
    """Returns a file's name without up to two image extensions, as in `a.jpg.png`."""
    return stem(stem(file.uri.rpartition("/")[2]))


def _form(name: str) -> str:
    """Returns what the names of one series share: their separators and any last word."""
    return re.sub(r"[^\W_]+(?=[\W_])|[^\W_]*\d[^\W_]*$", "", name)


@functools.lru_cache(maxsize=2**12)
def _words(folder: str) -> frozenset[str]:
    """Returns the names on a folder's path. A name with a split, such as `val_gt`, is the split."""
    return frozenset(roles.read_name(name).split or name for name in folder.split("/"))


def _masks_are_smaller(pairs: list[_Pair]) -> bool:
    """Returns whether the sizes of the files allow for masks, which compress well."""
    mask_extension, image_extension = (extension(file.uri) for file in pairs[0])
    if mask_extension in _UNCOMPRESSED:
        return True
    if mask_extension in LOSSLESS and mask_extension != image_extension:
        return True
    return sum(pair.mask.size for pair in pairs) < 0.9 * sum(pair.image.size for pair in pairs)
