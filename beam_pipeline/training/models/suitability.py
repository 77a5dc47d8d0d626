"""Checks that a data set suits a model, so that its predictions and scores do not mislead."""

import logging

from beam_pipeline import stops
from beam_pipeline.config.training import EvaluateOptions, PredictOptions
from beam_pipeline.dataset.slices import parse_slice
from beam_pipeline.dataset.stats import FeatureMap, Stats
from beam_pipeline.errors import DataError
from beam_pipeline.reading.examples import default_fit
from beam_pipeline.reading.source import RecordSource
from beam_pipeline.reading.stored import fixed_size, stored_size
from beam_pipeline.sample.split_names import TRAIN
from beam_pipeline.training import held_out, splits
from beam_pipeline.training.held_out import ImageGroup
from beam_pipeline.training.model_folder import ModelCard

_log = logging.getLogger(__name__)


def check_preparation(data: str, stats: Stats, card: ModelCard, accept: tuple[str, ...]) -> None:
    """Stops if the data set's images were not prepared as the model's training images were.

    It raises `DataError` if one of the two has images and the other features, or if their features
    differ.
    """
    if stats.feature_map != card.features:
        raise DataError(
            f"{data} holds {_describe_input(stats.feature_map)}, and the model takes "
            f"{_describe_input(card.features)}.\nPass a data set that holds what the model takes."
        )

    # For each flag that differs, the data set's value and the model's.
    differences = {}
    for name in ("value_range", "bands"):
        data_value = stats.options.get(name)
        model_value = card.pictures.get(name)
        if data_value and model_value and data_value != model_value:
            differences[name] = (_as_flag_value(data_value), _as_flag_value(model_value))
    fit = stats.options.get("fit")
    if fit in ("crop", "pad", "stretch") and fit != card.fit and _fit_had_effect(stats, card):
        if default_fit(stats) != card.fit:
            differences["fit"] = (fit, card.fit)
        else:
            # A model pads if its data set had boxes, so it may have trained on these very images.
            _log.warning("%s has cropped images: a model cannot see what was cut off.", data)

    if differences and "preparation" not in accept:
        data_flags = " ".join(f"--{name} {value}" for name, (value, _) in differences.items())
        model_flags = " ".join(f"--{name} {value}" for name, (_, value) in differences.items())
        raise stops.stop(
            f"{data} was converted with {data_flags}, and the model learnt with {model_flags}.",
            stops.accepting("preparation", "To give the model these images as they are"),
            advice=f"For the model's true answers, convert the images with {model_flags}.",
        )


def check_target(data: str, stats: Stats, card: ModelCard, accept: tuple[str, ...]) -> None:
    """Stops unless the data set has the target that a regression model predicts."""
    assert card.target
    column = card.target.column
    fix = f"Convert the images with --target_column {column}."
    if not stats.target_column:
        raise DataError(f"{data} has no target, and the model predicts {column}.\n{fix}")
    if stats.target_column != column and "preparation" not in accept:
        raise stops.stop(
            f"The target of {data} is {stats.target_column}, and the model predicts {column}.",
            stops.accepting("preparation", "If both are the same measure, in the same unit"),
            advice=fix,
        )


def _describe_input(features: FeatureMap | None) -> str:
    if not features:
        return "images"
    return f"features of {features.backbone}, {features.shape} {features.dtype}"


def _as_flag_value(numbers: list[float]) -> str:
    return ",".join(map(str, numbers))


def _fit_had_effect(stats: Stats, card: ModelCard) -> bool:
    """Returns whether `--fit` mattered, which it does not if all sources had the stored shape."""
    size = fixed_size(stats, stored_size(stats, card.size))
    if size is None:
        return False
    width = stats.sources.width
    height = stats.sources.height
    if width.min != width.max or height.min != height.max:
        return True
    return width.max * size.height != height.max * size.width


def choose_image_groups(
    options: PredictOptions | EvaluateOptions, card: ModelCard, view: RecordSource, split: str
) -> list[ImageGroup]:
    """Returns the images of `view` to predict for, in groups that each have their model.

    Images that the model trained on would make it look better than it is, so `evaluate` stops at
    them. `predict` stops only with the models of `--fold all`, and only if most images are such.
    """
    stats = view.sets[0].stats
    groups = _all_groups(options, card, stats, split)
    unseen_groups = [group for group in groups if not group.is_seen]
    seen_count = sum(len(group.numbers) for group in groups if group.is_seen)
    is_scoring = isinstance(options, EvaluateOptions)
    unseen_only = isinstance(options, EvaluateOptions) and options.unseen_only
    # Nobody would take a single model's predictions, or its scores on `train`, for held-out ones.
    # A view of `train` is another matter if it mixes training images with others.
    is_plain_train = parse_slice(split).split == TRAIN and not (view.is_view and unseen_groups)
    is_harmless = not card.members and (is_plain_train or not is_scoring)
    is_allowed = (is_harmless and not unseen_only) or "training_images" in options.accept
    are_few = seen_count <= view.count / 2
    if not seen_count or is_allowed or (are_few and not is_scoring):
        return groups
    if unseen_groups and (unseen_only or (are_few and _are_known_copies(card, view))):
        _log.warning(
            "The model trained on %d images of %s, so they are left out.", seen_count, split
        )
        return unseen_groups

    ways = [
        stops.Way(f"To use {name}, which it held out", {"split": name})
        for name in _held_out_splits(options, card, stats)
    ]
    if is_scoring and unseen_groups:
        others = view.count - seen_count
        ways.append(stops.Way(f"To score only the other {others:,}", {"unseen_only": "true"}))
    raise stops.stop(
        f"The model in {options.model_dir} trained on {seen_count:,} of the {view.count:,} images "
        f"in {splits.describe([split], options.where)} of {options.data}, so it would look better "
        "than it is.",
        *ways,
        stops.accepting("training_images", "To use its training images all the same"),
    )


def _are_known_copies(card: ModelCard, view: RecordSource) -> bool:
    """Returns whether a view is of splits that the model held out, in the model's own data set.

    Any training image there is a copy across splits, which the conversion has reported.
    """
    if not card.data or not card.data.version:
        return False
    if not card.members and splits.without_slices(card.data.splits) & set(view.splits):
        return False
    # Columns that were attached before or after the training do not make it another data set.
    trained_on = card.data.records_version or card.data.version
    return trained_on == held_out.data_version(view.sets[0])


def _held_out_splits(
    options: PredictOptions | EvaluateOptions, card: ModelCard, stats: Stats
) -> list[str]:
    """Returns the annotated splits that have none of the model's training images."""
    names = []
    for name in stats.splits:
        if not splits.is_annotated(stats, name):
            continue
        groups = _all_groups(options, card, stats, name)
        if groups and not any(group.is_seen for group in groups):
            names.append(name)
    return names


def _all_groups(
    options: PredictOptions | EvaluateOptions, card: ModelCard, stats: Stats, split: str
) -> list[ImageGroup]:
    """Returns the images of `split` that meet `--where`, by stored split and predicting model."""
    assert options.data
    groups = []
    for name in splits.stored_splits(options.data, stats, [split]):
        view = splits.open_view(options.data, [name], options.where)
        groups += held_out.group_by_model(options.model_dir, card.members, view)
    return groups
