"""What an annotation's coordinates refer to, and where they land in the stored image."""

from typing import NamedTuple

from beam_pipeline.sample import Box, Sample, geometry
from beam_pipeline.sample.geometry import Size

# As a share of the image's side. Annotation tools overshoot by a pixel or two, not by this.
_FAR = 0.05

# Left, top, right, bottom. Named tuples would cost more than all else that is done to a box.
Corners = tuple[float, float, float, float]


class Frame(NamedTuple):
    """A grid laid over the whole image. `orientation` turns it upright."""

    size: Size
    orientation: int = 1

    def point(self, x: float, y: float, relative: bool) -> tuple[float, float]:
        """As fractions of the upright image."""
        if not relative:
            x, y = x / self.size.width, y / self.size.height
        return geometry.to_upright(x, y, self.orientation)

    def box(self, instance: Box) -> Corners:
        """As fractions of the upright image, with the corners in order."""
        # `point` for both corners, written out: it runs twice for each of a million boxes.
        x0, y0, x1, y1 = instance.box
        if not instance.relative:
            width, height = self.size
            x0, y0, x1, y1 = x0 / width, y0 / height, x1 / width, y1 / height
        if self.orientation != 1:
            x0, y0 = geometry.to_upright(x0, y0, self.orientation)
            x1, y1 = geometry.to_upright(x1, y1, self.orientation)
        if x0 <= x1 and y0 <= y1:
            return x0, y0, x1, y1
        return min(x0, x1), min(y0, y1), max(x0, x1), max(y0, y1)


def is_far_outside(box: Corners) -> bool:
    left, top, right, bottom = box
    return left < -_FAR or top < -_FAR or right > 1 + _FAR or bottom > 1 + _FAR


def is_implausible(instance: Box, frame: Frame, box: Corners) -> bool:
    """Whether the box looks as if its numbers were read in the wrong units or the wrong format."""
    in_first_pixel = not instance.relative and 0 < max(instance.box) <= 1 < min(frame.size)
    return in_first_pixel or is_far_outside(box)


def same_shape(first: Size, second: Size) -> bool:
    """Whether one can be the other resized, each side rounded to a whole pixel."""
    return abs(first.width * second.height - first.height * second.width) <= max(*first, *second)


def frame_of(sample: Sample, upright: Size, orientation: int) -> tuple[Frame, str | None]:
    """The frame of a sample's objects, and the name of the repair if it is not the plain one."""
    plain = Frame(upright)
    if sample.declared is None or (size := Size(*sample.declared[:2])) == upright:
        return plain, None
    in_file = geometry.turned(upright, orientation)
    if size == in_file:
        return Frame(size, orientation), "annotations_turned_upright"
    if sample.declared.binding and _holds(Frame(size), sample):
        if same_shape(size, upright):
            return Frame(size), "annotations_rescaled"
        if same_shape(size, in_file):
            return Frame(size, orientation), "annotations_rescaled"
        if not _holds(plain, sample):
            return Frame(size), "annotations_rescaled"
    return plain, "declared_size_ignored"


def _holds(frame: Frame, sample: Sample) -> bool:
    return not any(is_far_outside(frame.box(instance)) for instance in sample.objects)


def implausible_before_reading(sample: Sample) -> int:
    """How many boxes are known to be implausible without the image."""
    if sample.declared and sample.declared.binding:
        frame, boxes = Frame(Size(*sample.declared[:2])), sample.objects
    else:
        frame, boxes = Frame(Size(1, 1)), tuple(each for each in sample.objects if each.relative)
    return sum(is_implausible(instance, frame, frame.box(instance)) for instance in boxes)
