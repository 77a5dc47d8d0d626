"""Learns from a file's first records what the names of its keys do not tell."""

from dataclasses import replace

from beam_pipeline import stops
from beam_pipeline.config.views import SourceOptions
from beam_pipeline.errors import DataError
from beam_pipeline.sample.split_names import split_named
from beam_pipeline.sources.layout.columns import boxes, labels
from beam_pipeline.sources.layout.record_fields import Declared, Values, texts
from beam_pipeline.sources.layout.record_fields.objects import find_box_keys
from beam_pipeline.sources.layout.record_fields.reader import Fields

# Among more keys than this, one with repeated values is no sign of a label.
_FEW_KEYS = 5
_LONGEST_CLASS = 60


def key_names(records: list[Values]) -> list[str]:
    """Returns the keys that any of the records has, in their order."""
    return list(dict.fromkeys(key for values in records for key in values))


def learn(
    declared: Declared, records: list[Values], options: SourceOptions, picture: str = ""
) -> Declared:
    """Returns `declared` with the keys that name splits, and the width of multi-hot labels."""
    names = key_names(records)
    split_keys = {key for key in names if _names_a_split(key, records, declared)}
    declared = replace(declared, split_keys=declared.split_keys | split_keys)
    fields = Fields(names, declared, options, picture)
    # Beside boxes, a list has a class for each box.
    if len(fields.labels) != 1 or fields.objects.box or "labels" not in options.include:
        return declared
    [key] = fields.labels
    rows = (values.get(key, []) for values in records)
    return replace(declared, hot_width=labels.multi_hot_width(rows, key in declared.classes))


def _names_a_split(key: str, records: list[Values], declared: Declared) -> bool:
    firsts = [value for values in records for value in values.get(key, [])[:1]]
    for value in (*firsts, *declared.classes.get(key, {}).values()):
        if isinstance(value, str | bytes) and len(value) <= _LONGEST_CLASS:
            text = value if isinstance(value, str) else value.decode(errors="replace")
            if split_named(text):
                return True
    return False


def check_nothing_is_lost(
    path: str, fields: Fields, records: list[Values], declared: Declared, options: SourceOptions
) -> None:
    """Stops if keys that would not be read look like boxes or labels."""
    if options.wants_objects and not fields.objects.box:
        names = [name for name in key_names(records) if name not in options.keep_columns]
        found = find_box_keys([name for name in names if _holds_numbers(name, records)])
        if found:
            box = ",".join(found[0])
            raise stops.stop(
                f"{path}: {box} may hold boxes, and would not be read.",
                stops.Way("To read them", {"box_columns": box}),
                boxes.without_objects(options),
            )
    if "labels" not in options.include:
        return
    check_label(path, fields, records, options)
    candidates = [key for key in fields.unknown if key in declared.classes]
    if not candidates and len(fields.unknown) <= _FEW_KEYS:
        candidates = [key for key in fields.unknown if _may_hold_classes(key, records)]
    if candidates:
        ways = [stops.Way(f"If it is {key}", {"label_column": key}) for key in candidates]
        cells = (
            [value for key in candidates for value in values.get(key, [])] for values in records
        )
        if len(candidates) > 1 and labels.multi_hot_width(cells):
            ways.insert(0, stops.Way("If each is a class", {"label_column": ",".join(candidates)}))
        raise stops.stop(
            f"{path} has no key with a usual name for the label, but {' or '.join(candidates)} "
            "may hold it.",
            *ways,
            stops.Way("For no labels", {"label_column": "none"}),
        )


def check_label(path: str, fields: Fields, records: list[Values], options: SourceOptions) -> None:
    """Stops where a table would: at several keys for the label, or several labels in one text."""
    if len(fields.labels) != 1 or fields.labels[0].startswith("image/"):
        return
    if fields.possible_labels[1:] and not options.label_column:
        raise stops.stop(
            f"{path}: {' or '.join(fields.possible_labels)} may be the label.",
            *(
                stops.Way(f"If it is {key}", {"label_column": key})
                for key in fields.possible_labels
            ),
        )
    lists = [values.get(fields.labels[0], []) for values in records]
    # A list has its labels apart already.
    if all(len(each) <= 1 for each in lists):
        cells = texts([each[0] for each in lists if each], "a class")
        labels.find_separator(
            fields.labels[0],
            cells,
            options,
            lambda cause, fix: DataError(f"{path}: {cause}.\n{fix}"),
        )


def _holds_numbers(key: str, records: list[Values]) -> bool:
    return all(type(value) in (int, float) for values in records for value in values.get(key, []))


def _may_hold_classes(key: str, records: list[Values]) -> bool:
    """Tells whether each record has a whole number or a short text there, and some are equal."""
    lists = [values[key] for values in records if values.get(key)]
    if labels.multi_hot_width(lists):
        return True
    if not all(len(each) == 1 and _may_be_class(each[0]) for each in lists):
        return False
    return len({each[0] for each in lists}) < len(lists)


def _may_be_class(value: object) -> bool:
    if isinstance(value, str | bytes):
        return 0 < len(value) <= _LONGEST_CLASS
    return isinstance(value, int)
