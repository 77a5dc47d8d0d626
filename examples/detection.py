"""Trains torchvision's Faster R-CNN on a data set with boxes, and prints what it then finds.

    shardwright convert coco records --image_size 320 --fit pad
    python examples/detection.py records --pretrained

It needs PyTorch and torchvision. `box_format="xyxy"` and `pad_objects=False` give the boxes as
torchvision's detectors take them.
"""

import argparse
import itertools

import torch
from torchvision.models import detection

import beam_pipeline

FIELDS = ["image", "boxes", "box_labels", "is_crowd"]
# torchvision keeps the label 0 for the background, so our class 0 is its label 1.
FIRST_LABEL = 1


def build_model(class_count: int, sides: tuple[int, int], pretrained: bool) -> torch.nn.Module:
    """Returns a small detector for images of these sides, perhaps with weights from COCO."""
    model = detection.fasterrcnn_mobilenet_v3_large_320_fpn(
        weights="DEFAULT" if pretrained else None,
        weights_backbone=None,
        min_size=min(sides),
        max_size=max(sides),
    )
    width = model.roi_heads.box_predictor.cls_score.in_features
    predictor = detection.faster_rcnn.FastRCNNPredictor(width, FIRST_LABEL + class_count)
    model.roi_heads.box_predictor = predictor
    return model


def images_of(batch: dict) -> list[torch.Tensor]:
    """Returns each image as [channels, height, width], with values from 0 to 1."""
    return list(batch["image"].permute(0, 3, 1, 2) / 255)


def targets_of(batch: dict) -> list[dict]:
    """Returns the boxes and labels of each image. A box around a crowd is not one object."""
    objects = zip(batch["boxes"], batch["box_labels"], batch["is_crowd"], strict=True)
    return [
        {"boxes": boxes[~is_crowd], "labels": labels[~is_crowd] + FIRST_LABEL}
        for boxes, labels, is_crowd in objects
    ]


def main() -> None:
    """Trains the model, and prints the likeliest object in each of a few held-out images."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("records", help="the --output of `shardwright convert`")
    parser.add_argument("--split", default="validation", help="the split to look for objects in")
    parser.add_argument("--pretrained", action="store_true", help="download weights to start from")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--batch_size", type=int, default=4)
    parser.add_argument("--learning_rate", type=float, default=3e-4)
    options = parser.parse_args()

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    train = beam_pipeline.open_dataset(
        options.records, "train", fields=FIELDS, channels=3, box_format="xyxy", pad_objects=False
    )
    held_out = beam_pipeline.open_dataset(
        options.records, options.split, fields=["image", "id"], channels=3
    )
    sides = train[0]["image"].shape[:2]
    model = build_model(len(train.classes), sides, options.pretrained).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), options.learning_rate)

    model.train()
    with train.batches(options.batch_size, augment="flip,crop") as batches:
        on_device = batches.to_torch(device)
        for epoch in range(1, options.epochs + 1):
            total = 0.0
            for batch in itertools.islice(on_device, batches.steps_per_epoch):
                loss = sum(model(images_of(batch), targets_of(batch)).values())
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                total += loss.item()
            print(f"Epoch {epoch}: loss {total / batches.steps_per_epoch:.3f}")

    model.eval()
    on_device = held_out.batches(options.batch_size, training=False, pad=False).to_torch(device)
    with torch.no_grad():
        results = model(images_of(next(on_device)))
    for image_id, found in zip(on_device.text["id"], results, strict=True):
        if not len(found["boxes"]):
            print(f"{image_id}: nothing")
            continue
        name = train.classes[found["labels"][0] - FIRST_LABEL]
        corners = found["boxes"][0].round().int().tolist()
        print(f"{image_id}: {name} ({found['scores'][0]:.2f}) at {corners}")


if __name__ == "__main__":
    main()
