"""Defines the augmentations' parameters, and parses the value of `augment`.

The text form is `resized_crop:scale=0.35..1,flip,randaugment:magnitude=7:ops=color/rotate`. It
needs no quotes in a shell or in YAML, and a model folder records a list of its items.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import PlainSerializer, PlainValidator

from beam_pipeline.config.values import split_list
from beam_pipeline.errors import UsageError

Range = tuple[float, float]

# The top of randaugment's scale of magnitudes.
MAX_MAGNITUDE = 30
# The operations of randaugment, in groups whose names `ops` takes too.
OP_GROUPS = {
    "color": (
        "identity",
        "brightness",
        "saturation",
        "contrast",
        "sharpness",
        "posterize",
        "solarize",
        "autocontrast",
        "equalize",
    ),
    "translate": ("translate_x", "translate_y"),
    "shear": ("shear_x", "shear_y"),
    "rotate": ("rotate",),
}
ALL_OPS = sum(OP_GROUPS.values(), ())

# A parser returns a parameter's value, or raises ValueError with a description of the right values.
_Parser = Callable[[Any], Any]


def _parameter(default: Any, parse: _Parser) -> Any:
    return dataclasses.field(default=default, metadata={"parse": parse})


def _as_float(value: Any) -> float:
    """Returns the value as a finite number, or else NaN, which fails every comparison."""
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan
    if isinstance(value, bool) or math.isinf(number):
        return math.nan
    return number


def _number(low: float, high: float, kind: type = float) -> _Parser:
    """Returns a parser of a number from `low` to `high`, which is whole if `kind` is int."""

    def parse(value: Any) -> float:
        number = _as_float(value)
        if not low <= number <= high or kind(number) != number:
            noun = "whole number" if kind is int else "number"
            raise ValueError(f"a {noun} from {low:g} to {high:g}")
        return kind(number)

    return parse


def _range(low: float, high: float, example: str) -> _Parser:
    """Returns a parser of a pair, or of a text such as "0.5..1", within `low` and `high`."""

    def parse(value: Any) -> Range:
        items = value.split("..") if isinstance(value, str) else split_list(value)
        ends = [_as_float(item) for item in items]
        if len(ends) != 2 or not low <= ends[0] <= ends[1] <= high:
            raise ValueError(f"a rising range within {low:g} and {high:g}, such as {example}")
        return ends[0], ends[1]

    return parse


def _jitter(centre: float, low: float, high: float, example: str) -> _Parser:
    """Returns a parser of a range, which may also be given as a distance from `centre`."""
    parse_range = _range(low, high, example)

    def parse(value: Any) -> Range:
        distance = _as_float(value)
        if 0 <= distance <= high - centre:
            # The rounding makes 1 - 0.7 the same as the 0.3 that a user would type.
            return max(low, round(centre - distance, 12)), round(centre + distance, 12)
        try:
            return parse_range(value)
        except ValueError as error:
            raise ValueError(f"a number from 0 to {high - centre:g}, or {error}") from None

    return parse


def _choice(**choices: Any) -> _Parser:
    """Returns a parser that gives the value of the keyword that is named."""

    def parse(value: Any) -> Any:
        name = str(value).lower()
        if name not in choices:
            raise ValueError(" or ".join(choices))
        return choices[name]

    return parse


def _parse_ops(value: Any) -> tuple[str, ...]:
    """Returns the named operations and the members of the named groups, in the standard order."""
    items = value.split("/") if isinstance(value, str) else split_list(value)
    chosen: set[str] = set()
    for item in map(str, items):
        chosen.update(OP_GROUPS.get(item, [item]))
    if not chosen or not chosen <= set(ALL_OPS):
        names = ", ".join(dict.fromkeys([*OP_GROUPS, *ALL_OPS]))
        raise ValueError(f"a list, such as color/rotate, of any of {names}")
    return tuple(name for name in ALL_OPS if name in chosen)


def _parse_erase_value(value: Any) -> int | str:
    if str(value) == "random":
        return "random"
    try:
        return _LEVEL(value)
    except ValueError as error:
        raise ValueError(f"{error}, or random") from None


_PROBABILITY = _number(0, 1)
_LEVEL = _number(0, 255, int)
_ALPHA = _number(0.001, 1000)
_AREAS = _range(0, 1, "0.1..0.5")
_RATIOS = _range(0.01, 100, "0.5..2")
_FACTORS = _jitter(1, 0, 100, "0.5..1.2")


@dataclass(frozen=True)
class NoParameters:
    """The parameters of an augmentation that has none."""


@dataclass(frozen=True)
class ResizedCrop:
    """The parameters of `resized_crop`, which resizes a random window to the output size."""

    # The window's share of the image's area, and its width divided by its height.
    scale: tuple[float, float] = _parameter((0.08, 1.0), _AREAS)
    ratio: tuple[float, float] = _parameter((3 / 4, 4 / 3), _RATIOS)


@dataclass(frozen=True)
class RandAugment:
    """The parameters of `randaugment`, which applies a few operations that it picks at random."""

    num_ops: int = _parameter(2, _number(0, 100, int))
    magnitude: float = _parameter(9.0, _number(0, MAX_MAGNITUDE))
    # The standard deviation of the noise that is added to each operation's magnitude.
    magnitude_std: float = _parameter(0.0, _number(0, MAX_MAGNITUDE))
    ops: tuple[str, ...] = _parameter(ALL_OPS, _parse_ops)
    interpolation: str = _parameter("nearest", _choice(nearest="nearest", bilinear="bilinear"))
    # The grey level of the pixels that a move uncovers.
    fill: int = _parameter(0, _LEVEL)
    # Whether a sheared or rotated box may become the upright box around its corners.
    loose_boxes: bool = _parameter(False, _choice(true=True, false=False))


@dataclass(frozen=True)
class ColorJitter:
    """The parameters of `color_jitter`, which makes up to four colour changes in a random order."""

    # The ranges of three factors, for which 1 changes nothing.
    brightness: tuple[float, float] = _parameter((0.6, 1.4), _FACTORS)
    contrast: tuple[float, float] = _parameter((0.6, 1.4), _FACTORS)
    saturation: tuple[float, float] = _parameter((0.6, 1.4), _FACTORS)
    # The range of the change of hue, in turns of the colour wheel.
    hue: tuple[float, float] = _parameter((0.0, 0.0), _jitter(0, -0.5, 0.5, "-0.1..0.2"))
    p: float = _parameter(1.0, _PROBABILITY)


@dataclass(frozen=True)
class Erase:
    """The parameters of `erase`, which paints over a random rectangle."""

    p: float = _parameter(0.5, _PROBABILITY)
    # The rectangle's share of the image's area, and its height divided by its width.
    scale: tuple[float, float] = _parameter((0.02, 0.33), _AREAS)
    ratio: tuple[float, float] = _parameter((0.3, 3.3), _RATIOS)
    # A grey level, or "random" for noise.
    value: int | str = _parameter(0, _parse_erase_value)


@dataclass(frozen=True)
class MixUp:
    """The parameters of `mixup`, which blends two images by a share from Beta(alpha, alpha)."""

    alpha: float = _parameter(0.2, _ALPHA)
    p: float = _parameter(1.0, _PROBABILITY)


@dataclass(frozen=True)
class CutMix:
    """The parameters of `cutmix`, which swaps a rectangle between two images."""

    alpha: float = _parameter(1.0, _ALPHA)
    p: float = _parameter(1.0, _PROBABILITY)


# The class of each augmentation's parameters, in the order in which the augmentations apply.
_PARAMETER_CLASSES: dict[str, type] = {
    "resized_crop": ResizedCrop,
    "crop": NoParameters,
    "turn": NoParameters,
    "flip_vertical": NoParameters,
    "flip": NoParameters,
    "brightness": NoParameters,
    "randaugment": RandAugment,
    "color_jitter": ColorJitter,
    "erase": Erase,
    "mixup": MixUp,
    "cutmix": CutMix,
}
NAMES = tuple(_PARAMETER_CLASSES)


@dataclass(frozen=True)
class Augmentations:
    """The parameters of each chosen augmentation, and None for the others.

    It is also a collection of the chosen names, in the order in which they apply.
    """

    resized_crop: ResizedCrop | None = None
    crop: NoParameters | None = None
    turn: NoParameters | None = None
    flip_vertical: NoParameters | None = None
    flip: NoParameters | None = None
    brightness: NoParameters | None = None
    randaugment: RandAugment | None = None
    color_jitter: ColorJitter | None = None
    erase: Erase | None = None
    mixup: MixUp | None = None
    cutmix: CutMix | None = None

    def __iter__(self) -> Iterator[str]:
        return (name for name in NAMES if getattr(self, name))

    def __contains__(self, name: object) -> bool:
        return name in list(self)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __str__(self) -> str:
        return ",".join(self.as_texts()) or "none"

    @property
    def mixes(self) -> bool:
        """Returns whether pairs of rows are mixed, which makes `label` a row of class shares."""
        return bool(self.mixup or self.cutmix)

    def without(self, *names: str) -> "Augmentations":
        """Returns a copy without the named augmentations."""
        return dataclasses.replace(self, **dict.fromkeys(names))

    def as_texts(self) -> list[str]:
        """Returns the text form of each augmentation, with the parameters that are not defaults."""
        texts = []
        for name in self:
            parameters = getattr(self, name)
            parts = [name]
            for field in dataclasses.fields(parameters):
                value = getattr(parameters, field.name)
                if value != field.default:
                    parts.append(f"{field.name}={_as_text(value)}")
            texts.append(":".join(parts))
        return texts


def _as_text(value: Any) -> str:
    if isinstance(value, tuple):
        separator = "/" if isinstance(value[0], str) else ".."
        return separator.join(map(_as_text, value))
    return str(value).lower().removesuffix(".0")


def _named_settings(value: Any) -> list[tuple[Any, Any]]:
    """Returns each name in a value of `augment`, with its settings as a mapping or a text."""
    if isinstance(value, Mapping):
        return list(value.items())
    pairs: list[tuple[Any, Any]] = []
    for item in split_list(value):
        if isinstance(item, Mapping):
            pairs += item.items()
        else:
            name, _, settings = str(item).partition(":")
            pairs.append((name.strip(), settings))
    return pairs


def _parse_settings(name: str, settings: Any) -> dict[str, Any]:
    """Returns the unparsed values of one augmentation's parameters, by their names."""
    if isinstance(settings, Mapping):
        return dict(settings)
    if not isinstance(settings, str | None):
        raise ValueError(f"give the parameters of {name} as a dict, or {{}} for the defaults")
    values = {}
    for setting in filter(None, (settings or "").split(":")):
        key, _, text = setting.partition("=")
        if key.strip() in values:
            raise ValueError(f"{name}'s {key.strip()} is given twice")
        values[key.strip()] = text.strip()
    return values


def _parse_parameters(name: str, settings: Any) -> Any:
    """Returns the dataclass of one augmentation's parameters."""
    parameter_class = _PARAMETER_CLASSES[name]
    fields = {field.name: field for field in dataclasses.fields(parameter_class)}
    values = {}
    for key, value in _parse_settings(name, settings).items():
        if key not in fields:
            known = ", ".join(fields) or "none"
            raise ValueError(f"{name} has no parameter {key!r}; it takes {known}")
        try:
            values[key] = fields[key].metadata["parse"](value)
        except ValueError as error:
            raise ValueError(f"{name}'s {key} must be {error}") from None
    return parameter_class(**values)


def _parse(value: Any) -> Augmentations:
    """Does the work of `parse_augment`, but raises ValueError with a phrase, as options need."""
    if isinstance(value, Augmentations):
        return value
    if isinstance(value, str) and value == "none":
        return Augmentations()
    chosen: dict[str, Any] = {}
    for name, settings in _named_settings(value):
        if name not in NAMES:
            raise ValueError(
                f"no augmentation is called {name!r}; choose from {', '.join(NAMES)}, and give "
                "parameters as in resized_crop:scale=0.35..1"
            )
        parameters = _parse_parameters(name, settings)
        if chosen.setdefault(name, parameters) != parameters:
            raise ValueError(f"{name} is named twice, with different parameters")
    if "crop" in chosen and "resized_crop" in chosen:
        raise ValueError("crop and resized_crop both choose the window, so keep only one")
    return Augmentations(**chosen)


def parse_augment(value: Any) -> Augmentations:
    """Returns the augmentations that a value of `augment` names, or raises a `UsageError`.

    The value is the text form, a list of its items, or a dict from names to dicts of parameters.
    None and "none" name no augmentation, and an `Augmentations` is returned as it is.
    """
    try:
        return _parse(value)
    except ValueError as error:
        raise UsageError(f"augment cannot be {value!r}: {error}.") from None


# The type of an `--augment` option. It is stored as a list such as ["flip", "erase:p=0.25"].
AugmentOption = Annotated[
    Augmentations, PlainValidator(_parse), PlainSerializer(Augmentations.as_texts)
]
