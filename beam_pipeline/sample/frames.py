"""Works out which coordinate frame an image's annotations use, and converts them from it.

An annotation may have been made on a resized copy of the image, or on the file's pixels before the
EXIF orientation was applied.
"""

from typing import NamedTuple

from beam_pipeline.sample import Box, Sample, geometry
from beam_pipeline.sample.geometry import Size

# A box is far outside the image if it overshoots by more than this share of a side. Annotation
# tools overshoot by only a pixel or two.
_MAX_OVERSHOOT = 0.05

# Left, top, right and bottom. A named tuple would cost more than all other work on a box.
Corners = tuple[float, float, float, float]


class Frame(NamedTuple):
    """A coordinate frame that covers the whole image.

    `size` is its extent in pixels, and `orientation` is the EXIF orientation that turns it upright.
    """

    size: Size
    orientation: int = 1

    def point(self, x: float, y: float, relative: bool) -> tuple[float, float]:
        """Returns a point as (x, y) in fractions of the upright image.

        `relative` says whether the given point is in fractions of this frame, and not in pixels.
        """
        if not relative:
            x = x / self.size.width
            y = y / self.size.height
        return geometry.to_upright(x, y, self.orientation)

    def box(self, instance: Box) -> Corners:
        """Returns an object's left, top, right and bottom in fractions of the upright image.

        Corners that were given in the wrong order are swapped.
        """
        # This inlines `point` for both corners, because it runs twice for each of a million boxes.
        x0, y0, x1, y1 = instance.box
        if not instance.relative:
            width, height = self.size
            x0 = x0 / width
            y0 = y0 / height
            x1 = x1 / width
            y1 = y1 / height
        if self.orientation != 1:
            x0, y0 = geometry.to_upright(x0, y0, self.orientation)
            x1, y1 = geometry.to_upright(x1, y1, self.orientation)
        if x0 <= x1 and y0 <= y1:
            return x0, y0, x1, y1
        return min(x0, x1), min(y0, y1), max(x0, x1), max(y0, y1)


def is_far_outside(box: Corners) -> bool:
    """Returns whether a box, in fractions of the image, reaches well past any edge."""
    left, top, right, bottom = box
    return (
        left < -_MAX_OVERSHOOT
        or top < -_MAX_OVERSHOOT
        or right > 1 + _MAX_OVERSHOOT
        or bottom > 1 + _MAX_OVERSHOOT
    )


def is_implausible(instance: Box, frame: Frame, box: Corners) -> bool:
    """Returns whether an object's numbers seem to have been read in the wrong units or format.

    That is so if its box is far outside the image, or lies within the first pixel, as fractions do
    when they are read as pixels. `box` must be `frame.box(instance)`.
    """
    in_first_pixel = not instance.relative and 0 < max(instance.box) <= 1 < min(frame.size)
    return in_first_pixel or is_far_outside(box)


def same_shape(first: Size, second: Size) -> bool:
    """Returns whether two sizes have the same aspect ratio, up to rounding to whole pixels."""
    return abs(first.width * second.height - first.height * second.width) <= max(*first, *second)


def frame_of(sample: Sample, upright: Size, orientation: int) -> tuple[Frame, str | None]:
    """Returns the frame that a sample's objects use, and the name of the repair that this implies.

    `upright` is the image's true size after its EXIF `orientation` is applied. The repair is None
    if the annotation declares that size, or declares no size.
    """
    upright_frame = Frame(upright)
    if sample.declared is None:
        return upright_frame, None
    declared = Size(sample.declared.width, sample.declared.height)
    if declared == upright:
        return upright_frame, None
    size_in_file = geometry.oriented_size(upright, orientation)
    if declared == size_in_file:
        return Frame(declared, orientation), "annotations_turned_upright"
    if sample.declared.binding and _all_boxes_fit(Frame(declared), sample):
        if same_shape(declared, upright):
            return Frame(declared), "annotations_rescaled"
        if same_shape(declared, size_in_file):
            return Frame(declared, orientation), "annotations_rescaled"
        if not _all_boxes_fit(upright_frame, sample):
            return Frame(declared), "annotations_rescaled"
    return upright_frame, "declared_size_ignored"


def _all_boxes_fit(frame: Frame, sample: Sample) -> bool:
    return not any(is_far_outside(frame.box(instance)) for instance in sample.objects)


def count_implausible_boxes(sample: Sample) -> int:
    """Returns how many of a sample's boxes are known to be implausible without reading the image.

    Boxes in pixels can be judged only if the annotation declares a binding size.
    """
    if sample.declared and sample.declared.binding:
        frame = Frame(Size(sample.declared.width, sample.declared.height))
        objects = sample.objects
    else:
        frame = Frame(Size(1, 1))
        objects = tuple(instance for instance in sample.objects if instance.relative)
    width, height = frame.size
    count = 0
    for instance in objects:
        left, top, right, bottom = instance.box
        # Nearly every box in pixels passes this test, which is several times cheaper.
        is_inside = 0 <= left <= right <= width and 0 <= top <= bottom <= height
        if is_inside and right > 1 and not instance.relative:
            continue
        if is_implausible(instance, frame, frame.box(instance)):
            count += 1
    return count
