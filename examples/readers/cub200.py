"""Reads Caltech-UCSD Birds-200-2011, whose text files refer to each image by a number.

    shardwright convert CUB_200_2011.tgz birds --reader examples/readers/cub200.py:read

Each image gets its species as its label, and the box of its bird.
"""

from beam_pipeline import Box, Sample


def by_number(file):
    """Returns the rest of each line by the number that the line starts with."""
    lines = file.read_text().splitlines()
    return dict(line.strip().split(maxsplit=1) for line in lines if line.strip())


def read(root):
    # The archive has the files in a folder of their own.
    for image_list in [*root.glob("images.txt"), *root.glob("*/images.txt")]:
        folder = image_list.parent
        class_names = by_number(folder / "classes.txt")
        classes = by_number(folder / "image_class_labels.txt")
        is_training = by_number(folder / "train_test_split.txt")
        boxes = by_number(folder / "bounding_boxes.txt")
        for number, name in by_number(image_list).items():
            species = class_names[classes[number]]
            x, y, width, height = map(float, boxes[number].split())
            yield Sample(
                id=name,
                uri=folder / "images" / name,
                # An image without a split goes to train, unless --splits divides such images.
                split=None if is_training[number] == "1" else "test",
                labels=[species],
                objects=[Box(species, (x, y, x + width, y + height))],
                source_id=int(number),
            )
