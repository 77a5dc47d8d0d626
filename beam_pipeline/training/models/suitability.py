"""Checks that a model's answers for a data set will mean what they seem to."""

import logging

from beam_pipeline import stops
from beam_pipeline.config.training import EvaluateOptions, PredictOptions
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.errors import DataError
from beam_pipeline.reading.examples import default_fit
from beam_pipeline.reading.stored import fixed_size, stored_size
from beam_pipeline.sample.split_names import TRAIN
from beam_pipeline.training import held_out, splits
from beam_pipeline.training.held_out import Group
from beam_pipeline.training.model_folder import ModelCard

_log = logging.getLogger(__name__)


def check_preparation(data: str, stats: Stats, card: ModelCard, accept: tuple[str, ...]) -> None:
    """Stops if the data set's images were not prepared as the model's training images were."""
    if stats.feature_map != card.features:
        held, taken = (
            f"features of {each.backbone}, {each.shape} {each.dtype}" if each else "images"
            for each in (stats.feature_map, card.features)
        )
        raise DataError(f"{data} holds {held}, and the model takes {taken}.\nPass a set of those.")

    # For each flag that differs, the data set's value and the model's.
    differences = {}
    for name in ("value_range", "bands"):
        given, wanted = stats.options.get(name), card.pictures.get(name)
        if given and wanted and given != wanted:
            differences[name] = (_as_typed(given), _as_typed(wanted))
    fit = stats.options.get("fit")
    if fit in ("crop", "pad", "stretch") and fit != card.fit and _changes_shape(stats, card):
        if default_fit(stats) != card.fit:
            differences["fit"] = (fit, card.fit)
        else:
            # A model pads if its data set had boxes, so it may have trained on these very images.
            _log.warning("%s has cropped images: a model cannot see what was cut off.", data)

    if differences and "preparation" not in accept:
        of_data = " ".join(f"--{name} {pair[0]}" for name, pair in differences.items())
        of_model = " ".join(f"--{name} {pair[1]}" for name, pair in differences.items())
        raise stops.stop(
            f"{data} was converted with {of_data}, and the model learnt with {of_model}.",
            stops.accepting("preparation", "To give the model these images as they are"),
            advice=f"For the model's true answers, convert the images with {of_model}.",
        )


def _as_typed(numbers: list[float]) -> str:
    return ",".join(map(str, numbers))


def _changes_shape(stats: Stats, card: ModelCard) -> bool:
    """Whether `--fit` made a difference. It makes none to images that have the stored shape."""
    size = fixed_size(stats, stored_size(stats, card.size))
    if size is None:
        return False
    width, height = stats.sources.width, stats.sources.height
    if width.min != width.max or height.min != height.max:
        return True
    return width.max * size.height != height.max * size.width


def fair_groups(
    options: PredictOptions | EvaluateOptions, card: ModelCard, stats: Stats, split: str
) -> list[Group]:
    """Returns the images to answer for, each group with its model.

    Images that the model trained on would flatter it. `evaluate` leaves a few of them out, and
    stops if they are most of the split.
    """
    groups = _groups(options, card, stats, split)
    seen = sum(group.image_count for group in groups if group.is_seen)
    total = sum(group.image_count for group in groups)
    is_scoring = isinstance(options, EvaluateOptions)
    # A single model's predictions, and its scores on `train`, do not pass for held-out ones.
    is_harmless = not card.members and (split == TRAIN or not is_scoring)
    if not seen or is_harmless or "training_images" in options.accept:
        return groups

    if seen > total / 2:
        ways = [
            stops.Way(f"To use {name}, which it held out", {"split": name})
            for name, counts in stats.splits.items()
            if splits.is_annotated(counts)
            and not any(group.is_seen for group in _groups(options, card, stats, name))
        ]
        raise stops.stop(
            f"The model in {options.model_dir} trained on {seen:,} of the {total:,} images in "
            f"{split} of {options.data}, so it would look better than it is.",
            *ways,
            stops.accepting("training_images", "To use its training images all the same"),
        )
    if not is_scoring:
        return groups
    _log.warning("The model trained on %d images of %s, so they are left out.", seen, split)
    return [group for group in groups if not group.is_seen]


def _groups(
    options: PredictOptions | EvaluateOptions, card: ModelCard, stats: Stats, split: str
) -> list[Group]:
    assert options.data
    groups = []
    for name in splits.covered_by(stats, split):
        groups += held_out.groups_of(options.model_dir, card.members, options.data, stats, name)
    return groups
