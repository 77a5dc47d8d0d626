"""Asks about masks that a run would not read, and proposes the flags that read them."""

import posixpath
from collections import defaultdict
from collections.abc import Iterator

from beam_pipeline.config.path_pattern import literal
from beam_pipeline.errors import DataError
from beam_pipeline.sample.split_names import TEST, split_named
from beam_pipeline.sources.layout import folders, mask_pairs, masks, roles
from beam_pipeline.sources.layout.masks import MaskFinder
from beam_pipeline.sources.layout.probe import InputProbe
from beam_pipeline.sources.layout.read_plan import ReadPlan
from beam_pipeline.sources.layout.unexplained import Unexplained
from beam_pipeline.sources.listing import paths
from beam_pipeline.sources.rows import extension
from beam_pipeline.stops import Way

_IF_ACCEPTED = "To leave the masks out"
_MOST_FOLDERS = 3
# So many masks are decoded to learn which colours or shades they use.
_MASKS_TO_DECODE = 32
_WHITE = 255
# Values from here up are shades that were chosen to be seen, and not class ids.
_LOWEST_SHADE = 28
# More shades than this are the soft edges of black and white masks.
_MOST_SHADES = 16


def find_unexplained(probe: InputProbe, plan: ReadPlan) -> Iterator[Unexplained]:
    """Yields the unread masks of an input that is read as plain folders.

    A few masks that are named as such only cause a warning.
    """
    options = probe.options
    is_stated = options.input_format != "auto" or options.class_masks or options.label_pattern
    if is_stated or probe.is_file or not plan.metadata.input_formats <= {"folders", "flat"}:
        return
    finder = masks.guess_masks(probe)
    if not (finder.folders or finder.by_name or finder.pattern):
        return
    image_probe = probe.without(finder.is_mask)
    are_many = 2 * (probe.image_count - image_probe.image_count) > image_probe.image_count
    found = mask_pairs.find(probe)
    named = masks.named_masks(probe)
    unnamed = [each for each in found if not named.is_mask(each.mask.uri)]
    if not (are_many or unnamed):
        return
    examples = [file.uri for group in probe.images for file in group.files]
    if plan.excludes and all(map(plan.excludes, filter(finder.is_mask, examples))):
        return

    readings = [way for root in _roots(probe, finder) for way in _readings(probe, root)]
    if found:
        first = (unnamed or found)[0]
        seen = (
            f"{first.mask.uri} seems to be a mask of {probe.roles.relative(first.image.uri)}. Such "
            "files mirror the names and sizes of the images, and hold only a few values."
        )
        if extension(first.mask.uri) not in mask_pairs.LOSSLESS:
            seen += "\nJPEG blurs class ids, so save the masks as PNG to read them."
        elif not readings:
            seen += "\n--class_masks needs one mask for an image, without blended colours."
        if unnamed:
            seen += "\nIf they are ordinary images, --input_format folders says so."
        yield Unexplained(seen, readings, if_accepted=_IF_ACCEPTED)
    elif readings and not folders.find_rule(image_probe).has_class_folders:
        seen = f"{next(filter(finder.is_mask, examples))} is named like the masks of the images."
        yield Unexplained(seen, readings, if_accepted=_IF_ACCEPTED)


def _roots(probe: InputProbe, finder: MaskFinder) -> list[str]:
    """Returns a value of --class_masks for each kind of masks, such as those of two annotators."""
    found = [folder for each in mask_pairs.find(probe) for folder in each.folders]
    by_name = defaultdict(list)
    for folder in sorted(found or finder.folders):
        by_name[roles.read_name(posixpath.basename(folder))._replace(split=None)].append(folder)
    if len(by_name) > 1:
        # --class_masks also reads the namesakes of its folder in the other splits.
        return [namesakes[-1] for namesakes in by_name.values()][:_MOST_FOLDERS]
    for namesakes in by_name.values():
        return [paths.common_folder([f"{folder}/" for folder in namesakes]).rstrip("/")]
    return [probe.root]


def _readings(probe: InputProbe, root: str) -> Iterator[Way]:
    """Yields the ways to read the masks in a folder, with the other flags that they need."""
    found_masks = mask_pairs.find(probe)
    for pattern in _image_patterns(probe) or [""]:
        options = probe.options._replace(class_masks=root)
        flags = {"class_masks": root}
        meaning = "If they are class masks"
        if root != probe.root:
            meaning = f"If {probe.roles.relative(root)} holds class masks"
        if pattern:
            options = options._replace(path_pattern=(pattern,))
            flags["path_pattern"] = pattern
            meaning += f" for {pattern}"
        try:
            image_probe, finder = folders.without_masks(probe.with_options(options))
        except DataError:
            continue
        assert finder
        paired = [group.part(finder.is_mask) for group in probe.images]
        paired = [group for group in paired if (group.folder, group.kind) in finder.mappings]
        files = [file for group in paired for file in group.files if finder.row_of(file)]
        spread = files[:: max(1, len(files) // _MASKS_TO_DECODE)][:_MASKS_TO_DECODE]
        decoded = list(filter(None, map(mask_pairs.pixels_of, spread)))
        if found_masks and any(pixels.has_colours and not pixels.values for pixels in decoded):
            # No list of colours can cover soft edges.
            continue
        mask_values = _mask_values(decoded)
        if mask_values:
            flags["mask_values"] = mask_values
        if _lacks_masks(image_probe, finder, sum(group.count for group in paired)):
            flags["max_rejected"] = "100%"
            meaning += ", and images without one are left out"
        yield Way(meaning, flags)
        has_classes = not options.path_pattern and folders.find_rule(image_probe).has_class_folders
        if has_classes and not finder.classes_without_masks:
            # The folders may be cities or videos.
            yield Way(f"{meaning}, and no folder is a class", flags | {"input_format": "flat"})


def _lacks_masks(image_probe: InputProbe, finder: MaskFinder, mask_count: int) -> bool:
    """Returns whether there are fewer masks than images that would be rejected without one."""
    needed = 0
    is_estimate = False
    has_test_masks = any(mapping.split == TEST for mapping in finder.mappings.values())
    for group in image_probe.images:
        if masks.is_left_out(image_probe, group.files[0].uri):
            continue
        is_test = image_probe.roles.parse_path(group.folder).split == TEST
        if (has_test_masks or not is_test) and not finder.excuses(group.files[0].uri):
            needed += group.count
        is_estimate |= not group.is_whole and (group.folder, group.kind) in finder.mappings
    return mask_count < (needed / 2 if is_estimate else needed)


def _image_patterns(probe: InputProbe) -> list[str]:
    """Returns a path pattern for each folder that the masks mirror, if they mirror several."""
    found = mask_pairs.find(probe)
    if probe.options.path_pattern or not found or len(found[0].image_folders) < 2:
        return []
    patterns = []
    mask_names = found[0].mask.uri.split("/")
    for folder in found[0].image_folders:
        parts = []
        for name in probe.roles.relative(folder).split("/"):
            if split_named(name):
                parts.append("{split}")
            elif name in mask_names:
                parts.append("*")
            else:
                parts.append(literal(name))
        patterns.append("/".join([*parts, "*"]))
    return patterns


def _mask_values(decoded: list[mask_pairs.Pixels]) -> str | None:
    """Returns --mask_values for masks in colours or shades, or None if their values are class ids.

    Black and white masks need none either.
    """
    if any(pixels.has_colours and pixels.values for pixels in decoded):
        colours = set()
        for pixels in decoded:
            scale = 1 if pixels.has_colours else 0x010101
            colours |= {value * scale for value in pixels.values}
        numbered = enumerate(sorted(colours | {0})[:_WHITE])
        return ",".join(f"#{colour:06x}={number}" for number, colour in numbered)

    shades = sorted({value for pixels in decoded for value in pixels.values} - {0})
    are_few = 1 < len(shades) <= _MOST_SHADES and all(pixels.values for pixels in decoded)
    if are_few and shades[0] >= _LOWEST_SHADE and shades[-1] == _WHITE:
        return ",".join(f"{shade}={number}" for number, shade in enumerate(shades, 1))
    return None
