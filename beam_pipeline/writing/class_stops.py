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

_EDIT_FLAGS = ("rename_classes", "keep_classes", "drop_classes")


def ask_about_misspellings(
    input_classes: Collection[str], edits: ClassEdits, options: WriteOptions, old: Stats | None
) -> None:
    """Raises a stop if a class edit names a class that does not exist but is close to one.

    `input_classes` are the classes before the edits. A flag is not checked if the data set `old`
    was made with the same value, because the class may have left the input since.
    """
    if "unknown_classes" in options.accept:
        return
    for flag, name, nearest in class_edits.unknown_names(input_classes, edits):
        given = options.recorded[flag]
        if not nearest or (old and old.options.get(flag) == given):
            continue
        ways = [stops.accepting("unknown_classes", "If the name is right")]
        # A string is the path of a file of names, which a flag cannot correct.
        if name in given and not isinstance(given, str):
            corrected = {flag: _with_name_replaced(given, name, nearest)}
            ways.insert(0, Way(f"If you meant {nearest!r}", corrected))
        raise stops.stop(
            f"--{flag} names {name!r}, and there is no such class. The nearest is {nearest!r}.",
            *ways,
        )


def _with_name_replaced(given: list[str] | dict[str, str], wrong: str, right: str) -> str:
    """Returns a flag's list of names or of OLD=NEW pairs as text, with one name corrected."""
    items = []
    for name in given:
        item = right if name == wrong else name
        if isinstance(given, dict):
            item = f"{item}={given[name]}"
        items.append(item)
    return ",".join(items)


def ask_about_mask_numbers(
    input_classes: Collection[str],
    metadata: SourceMetadata,
    schema: Schema,
    options: WriteOptions,
    base: Stats | None,
) -> None:
    """Raises a stop if class edits renumber the classes, but not the values in the class masks.

    Nothing in a mask says whether its values count from 0 or from 1, or refer to these classes at
    all. So the user chooses, and the stop spells out each choice as --mask_values.
    """
    mapping = options.recorded["mask_values"]
    if "unrelated_masks" in options.accept or mapping == mask_kinds.BINARY:
        return
    is_inherited = base and (base.options.get("mask_values") or {}) == mapping
    if base and is_inherited:
        has_same_edits = all(
            options.recorded[flag] == base.options.get(flag) for flag in _EDIT_FLAGS
        )
        # The question was answered when the base was made, unless the base predates this check.
        if has_same_edits and (
            _maps_class_ids(mapping) or not migration.has_unchecked_pixels(base)
        ):
            return
        if _maps_class_ids(mapping) and _has_edits(base.options):
            raise _outdated_mapping_stop(options)
    if not schema.class_edits:
        return
    if _maps_class_ids(mapping) and not is_inherited:
        # The user has given the new numbers.
        return

    if base and not _has_edits(base.options):
        old_classes = base.classes
    else:
        old_classes = _classes_before_edits(input_classes, metadata, options)
    # For each index into the old classes: the new index, or None if the class is dropped.
    new_indices = {}
    for old_index, name in enumerate(old_classes):
        new_name = schema.class_edits.apply_to_name(name)
        new_indices[old_index] = schema.class_index.get(new_name or "")
    if old_classes and all(old == new for old, new in new_indices.items()):
        return
    raise stops.stop(
        f"The classes of {options.input} are renumbered or dropped, and the values in its class "
        "masks would no longer match them.",
        *_mask_ways(new_indices, old_classes, metadata, schema, mapping),
        stops.accepting("unrelated_masks", "If the values are not the numbers of these classes"),
        advice="For any other numbering, map each old value to its new one with --mask_values.",
    )


def _has_edits(recorded: Mapping[str, object]) -> bool:
    return any(recorded.get(flag) for flag in _EDIT_FLAGS)


def _maps_class_ids(mapping: Mapping[str, int]) -> bool:
    """Returns whether --mask_values maps class ids, and not only colours, ranges or white."""
    return any(key.isdecimal() and int(key) < PADDING for key in mapping)


def _outdated_mapping_stop(options: WriteOptions) -> StopError:
    """Returns the stop for --mask_values that were inherited from a base with other class edits."""
    return stops.stop(
        f"The classes are edited differently than in {options.base}, but --mask_values still "
        "gives the class masks the old numbers.",
        stops.accepting("unrelated_masks", "If the values are not the numbers of these classes"),
        advice="Run it with --mask_values= (empty), and it offers the new numbers.",
    )


def _classes_before_edits(
    input_classes: Collection[str], metadata: SourceMetadata, options: WriteOptions
) -> list[str]:
    """Returns the classes in the order that they would have without any edit."""
    given = options.recorded["class_names"]
    if isinstance(given, str):
        given = read_names(TextFile(given, options.recorded["encoding"]))
    if given and set(given) >= set(input_classes):
        return list(given)
    declared = metadata.declared_classes
    undeclared = sorted(set(input_classes) - declared.keys())
    if all(name.isdecimal() for name in undeclared):
        undeclared.sort(key=int)
    return sorted(declared, key=lambda name: (declared[name], name)) + undeclared


def _mask_ways(
    new_indices: dict[int, int | None],
    old_classes: list[str],
    metadata: SourceMetadata,
    schema: Schema,
    mapping: dict[str, int],
) -> list[Way]:
    """Returns a way to continue for each numbering that the masks may have."""
    if not old_classes:
        return []
    new_ids = schema.object_ids or range(1, len(schema.classes) + 1)
    category_ids = {name: int(text) for name, text in metadata.category_ids if text.isdecimal()}
    # Each of these maps old mask values to new ones, under one assumption about the old values.
    from_0 = {}
    from_1 = {}
    by_category = {}
    for old_index, new_index in new_indices.items():
        if new_index is None:
            from_0[old_index] = PADDING
            new_id = 0
        else:
            from_0[old_index] = new_index
            new_id = new_ids[new_index]
        from_1[old_index + 1] = new_id
        name = old_classes[old_index]
        if name in category_ids:
            by_category[category_ids[name]] = new_id

    first_class = old_classes[0]
    numberings = {
        f"If 0 is the background and 1 is {first_class} (dropped classes become 0)": from_1,
        f"If 0 is {first_class} (dropped classes become 255, which losses ignore)": from_0,
    }
    if by_category and by_category != from_1:
        numberings["If they are the category ids (dropped classes become 0)"] = by_category
    ways = []
    for meaning, numbers in numberings.items():
        fits_in_a_mask = max(numbers) < PADDING and max(numbers.values()) <= PADDING
        if fits_in_a_mask:
            ways.append(Way(meaning, {"mask_values": _combine_mappings(mapping, numbers)}))
    return ways


def _combine_mappings(mapping: dict[str, int], numbers: dict[int, int]) -> str:
    """Returns the --mask_values that apply the user's own mapping, and then the new numbers."""
    pairs = {key: numbers.get(value, value) for key, value in mapping.items()}
    ranges = [key.split("-") for key in mapping if "-" in key]
    changed = {old: new for old, new in numbers.items() if old != new}
    # If no number changes, all are listed, so that the flag is not empty.
    for old, new in (changed or numbers).items():
        if not any(int(low) <= old <= int(high) for low, high in ranges):
            pairs.setdefault(str(old), new)
    return ",".join(f"{old}={new}" for old, new in pairs.items())
