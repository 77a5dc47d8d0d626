"""Reads shuffled numpy batches of 64 with one library, and prints images per CPU second and second.

    python readers.py NAME FOLDER [prepare | AUGMENT]

`prepare` first stores the class folders in FOLDER/pictures in that library's container.
"""

import io
import itertools
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image

BATCH, STEPS, WARM_UP = 64, 120, 8


def pictures(folder):
    for label, its in enumerate(sorted(Path(folder, "pictures").iterdir())):
        yield from ((path, label) for path in sorted(its.iterdir()))


def batches(folder, augment):
    import beam_pipeline

    return beam_pipeline.open_dataset(folder).batches(BATCH, augment=augment)


def load(folder, augment):
    from beam_pipeline.training import load

    return iter(load(folder, "train", BATCH, augment=augment))


def webdataset(folder, mode):
    import webdataset as wds

    if mode == "prepare":
        with wds.TarWriter(f"{folder}/set.tar") as tar:
            for path, label in pictures(folder):
                tar.write({"__key__": path.stem, "jpg": path.read_bytes(), "cls": label})
    dataset = wds.WebDataset(f"{folder}/set.tar", shardshuffle=False).repeat().shuffle(1000)
    return iter(dataset.decode("rgb8").to_tuple("jpg", "cls").batched(BATCH))


def datasets(folder, mode):
    import datasets

    if mode == "prepare":
        paths, labels = zip(*pictures(folder), strict=True)
        columns = {"image": [{"bytes": path.read_bytes()} for path in paths], "label": labels}
        features = datasets.Features(image=datasets.Image(), label=datasets.Value("int64"))
        datasets.Dataset.from_dict(columns, features).save_to_disk(f"{folder}/arrow")
    dataset = datasets.load_from_disk(f"{folder}/arrow").with_format("numpy")
    epochs = (dataset.shuffle(seed=n, keep_in_memory=True) for n in itertools.count())
    return (batch for epoch in epochs for batch in epoch.iter(BATCH))


def grain(folder, mode):
    import grain
    from array_record.python.array_record_module import ArrayRecordWriter

    if mode == "prepare":
        writer = ArrayRecordWriter(f"{folder}/set.array_record", "group_size:1,uncompressed")
        for path, label in pictures(folder):
            writer.write(bytes([label]) + path.read_bytes())
        writer.close()
    source = grain.MapDataset.source(
        grain.sources.ArrayRecordDataSource(f"{folder}/set.array_record")
    )
    decoded = (
        source.shuffle(0).repeat().map(lambda r: (np.asarray(Image.open(io.BytesIO(r[1:]))), r[0]))
    )
    return iter(decoded.to_iter_dataset(grain.ReadOptions(2, 2 * BATCH)).batch(BATCH))


def image_folder(folder, _):
    from torch.utils.data import DataLoader
    from torchvision.datasets import ImageFolder
    from torchvision.transforms import PILToTensor

    loader = DataLoader(ImageFolder(f"{folder}/pictures", PILToTensor()), BATCH, shuffle=True)
    return (batch for _ in itertools.count() for batch in loader)


if __name__ == "__main__":
    name, folder, mode = (*sys.argv[1:], "")[:3]
    reader = globals()[name](folder, mode)
    for _ in itertools.islice(reader, WARM_UP):
        pass
    began = np.array([time.process_time(), time.perf_counter()])
    for _ in itertools.islice(reader, 1 if mode == "prepare" else STEPS):
        pass
    rates = STEPS * BATCH / (np.array([time.process_time(), time.perf_counter()]) - began)
    Path("rates").write_text(" ".join(map(str, rates)))
