"""Gives each image the split, the class and the columns that --path_pattern states."""

from dataclasses import dataclass

from beam_pipeline.config import path_pattern
from beam_pipeline.config.path_pattern import LABEL, SPLIT, compile_pattern
from beam_pipeline.config.views import SourceOptions
from beam_pipeline.errors import DataError
from beam_pipeline.sample.split_names import is_split, split_named
from beam_pipeline.sources import listing
from beam_pipeline.sources.layout import roles
from beam_pipeline.sources.layout.probe import InputProbe
from beam_pipeline.sources.layout.read_plan import ReadPlan
from beam_pipeline.sources.listing import paths
from beam_pipeline.sources.rows import AnnotationRow


@dataclass(frozen=True)
class PatternRule:
    """The patterns of --path_pattern, of which the first that matches an image's path applies."""

    root: str
    options: SourceOptions
    # Whether annotations decide which images are written, so that a path only adds to those.
    only_adds: bool = False

    def values(self, uri: str) -> dict[str, str] | None:
        """Returns the value of each name in braces, or None if no pattern matches the image.

        A pattern does not match where its `{split}` would stand for anything but a split.
        """
        start = paths.id_start(uri, self.root)
        if not start:
            return None
        path = listing.image_id(uri[start:])
        for pattern in self.options.path_pattern:
            values = compile_pattern(pattern).match(path)
            if values is None:
                continue
            if SPLIT not in values:
                return values
            split = _split_for(values[SPLIT])
            if split:
                return values | {SPLIT: split}
        return None

    def excludes(self, uri: str) -> bool:
        """Returns whether no pattern matches an image."""
        return self.values(uri) is None

    def row(self, uri: str) -> AnnotationRow | None:
        """Returns the row that an image gets from its path, or None if no pattern matches."""
        values = self.values(uri)
        if values is None:
            return None
        split = values.pop(SPLIT, None if self.only_adds else "")
        label = values.pop(LABEL, None)
        return AnnotationRow(
            uri,
            split=split,
            labels=(label,) if label and "labels" in self.options.include else (),
            group=values.get(self.options.group_by or ""),
            columns=tuple(values.items()),
            id_start=paths.id_start(uri, self.root),
            optional=self.only_adds,
        )


def _split_for(name: str) -> str | None:
    """Returns the split that a name such as `valid` or `Final_Training` stands for, or None."""
    if is_split(name):
        return name
    return split_named(name) or roles.read_name(name).split


def apply_patterns(probe: InputProbe, plan: ReadPlan) -> None:
    """Makes a plan take what it knows from paths from --path_pattern, and not from its own rule.

    Raises DataError if the patterns match none of the images in the sample of the listing.
    """
    options = probe.options
    rule = PatternRule(options.image_root or probe.root, options, only_adds=not plan.takes_all)
    examples = sorted(file.uri for group in probe.images for file in group.files)
    matched = [uri for uri in examples if not rule.excludes(uri)]
    is_sample_whole = all(group.is_whole for group in probe.images)
    if examples and not matched and is_sample_whole:
        raise DataError(
            f"--path_pattern {' or '.join(options.path_pattern)} matches no image in {rule.root}, "
            f"whose paths look like {probe.roles.relative(examples[0])}.\n"
            "Write the whole path inside the input, with * for the file's name."
        )

    plan.row_of_image = rule.row
    plan.excludes = rule.excludes
    if path_pattern.names_in(options.path_pattern) - {SPLIT, LABEL}:
        # Only the join makes rows with columns and groups.
        plan.is_plain = False
    for uri in matched[:1]:
        values = rule.values(uri) or {}
        meanings = ", ".join(f"its {name} is {value}" for name, value in values.items())
        plan.metadata.readings.append(
            f"{probe.roles.relative(uri)}: {meanings or 'no split and no class'}"
        )
