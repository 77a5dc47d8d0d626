"""Refuses augmentations that would leave a field wrong."""

from collections.abc import Collection

from beam_pipeline.config.augmentations import OP_GROUPS, Augmentations, RandAugment
from beam_pipeline.errors import UsageError
from beam_pipeline.reading.fields import OBJECT_FIELDS, SPATIAL_FIELDS

# These fields describe what one image shows, and have no room for a second image's share.
_UNMIXABLE_FIELDS = SPATIAL_FIELDS | OBJECT_FIELDS | {"captions", "target"}
_SLANTING_OPS = {*OP_GROUPS["shear"], *OP_GROUPS["rotate"]}


def check_fields(
    augmentations: Augmentations, names: Collection[str], columns: Collection[str] = ()
) -> None:
    """Raises a `UsageError` unless the augmentations can carry these fields and columns."""
    if "features" in names:
        others = ", ".join(augmentations.without("mixup"))
        if others:
            raise UsageError(
                f"Only images can be augmented with {others}, and these records hold features.\n"
                "Of the augmentations, only mixup works on features."
            )
    elif augmentations and "image" not in names and not SPATIAL_FIELDS & set(names):
        raise UsageError("Only images can be augmented, and none are being read.")
    if augmentations.mixup:
        _check_mixing("mixup", [*names, *columns], _UNMIXABLE_FIELDS | {*columns})
    if augmentations.cutmix:
        # A class mask is cut and pasted like its image.
        unmixable = _UNMIXABLE_FIELDS - {"class_mask"} | {*columns}
        _check_mixing("cutmix", [*names, *columns], unmixable)
    if augmentations.randaugment and "boxes" in names:
        _check_boxes(augmentations.randaugment)


def _check_mixing(augmentation: str, names: Collection[str], unmixable: set[str]) -> None:
    refused = [name for name in names if name in unmixable]
    if not refused:
        return
    kept = [name for name in names if name not in unmixable and name != "id"]
    raise UsageError(
        f"{augmentation} makes one image of two, so it cannot carry {', '.join(refused)}.\n"
        f"Leave out {augmentation}, or read only the other fields, with fields={kept or ['image']}."
    )


def _check_boxes(parameters: RandAugment) -> None:
    if parameters.loose_boxes or not _SLANTING_OPS & set(parameters.ops):
        return
    raise UsageError(
        "randaugment shears and rotates, after which a box no longer fits its object.\n"
        "To keep boxes exact, use randaugment:ops=color/translate. To accept the upright box "
        "around each slanted one, use randaugment:loose_boxes=true. If you need no boxes, leave "
        "them out of `fields`."
    )
