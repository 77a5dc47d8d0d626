"""Stops a run in which --rename_classes, --keep_classes or --drop_classes would go wrong."""

from collections.abc import Collection, Mapping

from beam_pipeline import stops
from beam_pipeline.config.views import WriteOptions
from beam_pipeline.dataset import migration
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.encoding.annotations import mask_kinds
from beam_pipeline.encoding.annotations.class_masks import PADDING
from beam_pipeline.sample.class_edits import ClassEdits
from beam_pipeline.sample.schema import Schema
from beam_pipeline.selection import class_edits
from beam_pipeline.sources.formats.parsing.text import TextFile
from beam_pipeline.sources.layout.class_names import read_names
from beam_pipeline.sources.scan_result import SourceMetadata
from beam_pipeline.stops import StopError, Way

_FLAGS = ("rename_classes", "keep_classes", "drop_classes")


def ask_about_misspellings(
    seen: Collection[str], edits: ClassEdits, options: WriteOptions, old: Stats | None
) -> None:
    """Raises a stop for a name that is no class, but close to one.

    `seen` are the input's classes before the edits. A flag that `old` was made with is not asked
    about, since a class may have left the input since.
    """
    if "unknown_classes" in options.accept:
        return
    for flag, name, nearest in class_edits.unknown_names(seen, edits):
        given = options.recorded[flag]
        if not nearest or (old and old.options.get(flag) == given):
            continue
        ways = [stops.accepting("unknown_classes", "If the name is right")]
        if name in given and not isinstance(given, str):
            meant = {flag: _with_name_replaced(given, name, nearest)}
            ways.insert(0, Way(f"If you meant {nearest!r}", meant))
        raise stops.stop(
            f"--{flag} names {name!r}, and there is no such class. The nearest is {nearest!r}.",
            *ways,
        )


def _with_name_replaced(given: list[str] | dict[str, str], wrong: str, right: str) -> str:
    items = []
    for name in given:
        item = right if name == wrong else name
        items.append(f"{item}={given[name]}" if isinstance(given, dict) else item)
    return ",".join(items)


def ask_about_mask_numbers(
    seen: Collection[str],
    metadata: SourceMetadata,
    schema: Schema,
    options: WriteOptions,
    base: Stats | None,
) -> None:
    """Raises a stop if classes get other numbers, and the values in class masks would not follow.

    Nothing in a mask says whether its values count from 0 or from 1, or have to do with these
    classes at all. So the user chooses, and the choice is spelt out as --mask_values.
    """
    mapping = options.recorded["mask_values"]
    if "unrelated_masks" in options.accept or mapping == mask_kinds.BINARY:
        return
    is_inherited = base and (base.options.get("mask_values") or {}) == mapping
    if base and is_inherited:
        has_same_edits = all(options.recorded[flag] == base.options.get(flag) for flag in _FLAGS)
        if has_same_edits and (_renumbers(mapping) or not migration.has_unchecked_pixels(base)):
            return
        if _renumbers(mapping) and _has_edits(base.options):
            raise _outdated_mapping_stop(options)
    if not schema.class_edits or (_renumbers(mapping) and not is_inherited):
        return
    if base and not _has_edits(base.options):
        before = base.classes
    else:
        before = _classes_before_edits(seen, metadata, options)
    # Each old place in the list of classes has a new one, or None if its class is dropped.
    places = {}
    for place, name in enumerate(before):
        places[place] = schema.class_index.get(schema.class_edits.of(name) or "")
    if before and all(old == new for old, new in places.items()):
        return
    raise stops.stop(
        f"The classes of {options.input} are renumbered or dropped, and the values in its class "
        "masks would no longer match them.",
        *_mask_ways(places, before, metadata, schema, mapping),
        stops.accepting("unrelated_masks", "If the values are not the numbers of these classes"),
        advice="For any other numbering, map each old value to its new one with --mask_values.",
    )


def _has_edits(recorded: Mapping[str, object]) -> bool:
    return any(recorded.get(flag) for flag in _FLAGS)


def _renumbers(mapping: Mapping[str, int]) -> bool:
    """Returns whether --mask_values maps class ids, and not only colours, ranges or white."""
    return any(key.isdecimal() and int(key) < PADDING for key in mapping)


def _outdated_mapping_stop(options: WriteOptions) -> StopError:
    """The base's --mask_values were for its own edits, and fit no others."""
    return stops.stop(
        f"The classes are edited differently than in {options.base}, but --mask_values still "
        "gives the class masks the old numbers.",
        stops.accepting("unrelated_masks", "If the values are not the numbers of these classes"),
        advice="Run it with --mask_values= (empty), and it offers the new numbers.",
    )


def _classes_before_edits(
    seen: Collection[str], metadata: SourceMetadata, options: WriteOptions
) -> list[str]:
    """Returns the classes in the order that they would have without any edit."""
    given = options.recorded["class_names"]
    if isinstance(given, str):
        given = read_names(TextFile(given, options.recorded["encoding"]))
    if given and set(given) >= set(seen):
        return list(given)
    declared = metadata.declared_classes
    others = sorted(set(seen) - declared.keys())
    if all(name.isdecimal() for name in others):
        others.sort(key=int)
    return sorted(declared, key=lambda name: (declared[name], name)) + others


def _mask_ways(
    places: dict[int, int | None],
    before: list[str],
    metadata: SourceMetadata,
    schema: Schema,
    mapping: dict[str, int],
) -> list[Way]:
    """Returns a way for each numbering that the masks may have."""
    if not before:
        return []
    new_ids = schema.object_ids or range(1, len(schema.classes) + 1)
    from_0, from_1, by_category = {}, {}, {}
    categories = {name: int(text) for name, text in metadata.category_ids if text.isdecimal()}
    for old, new in places.items():
        from_0[old] = PADDING if new is None else new
        from_1[old + 1] = 0 if new is None else new_ids[new]
        if before[old] in categories:
            by_category[categories[before[old]]] = from_1[old + 1]
    numberings = {
        f"If 0 is the background and 1 is {before[0]} (dropped classes become 0)": from_1,
        f"If 0 is {before[0]} (dropped classes become 255, which losses ignore)": from_0,
    }
    if by_category and by_category != from_1:
        numberings["If they are the category ids (dropped classes become 0)"] = by_category
    ways = []
    for meaning, numbers in numberings.items():
        if max(numbers) < PADDING and max(numbers.values()) <= PADDING:
            ways.append(Way(meaning, {"mask_values": _after(mapping, numbers)}))
    return ways


def _after(mapping: dict[str, int], numbers: dict[int, int]) -> str:
    """Returns the --mask_values that apply the user's own mapping, and then the new numbers."""
    pairs = {key: numbers.get(value, value) for key, value in mapping.items()}
    ranges = [key.split("-") for key in mapping if "-" in key]
    changed = {old: new for old, new in numbers.items() if old != new} or numbers
    for old, new in changed.items():
        if not any(int(low) <= old <= int(high) for low, high in ranges):
            pairs.setdefault(str(old), new)
    return ",".join(f"{old}={new}" for old, new in pairs.items())
