"""Small annotated data sets in every format, and reading them without Beam."""

import functools
import itertools
import json
from collections import defaultdict
from pathlib import Path

import pyarrow as pa

from beam_pipeline.config.convert import Config
from beam_pipeline.config.views import SelectionOptions, SourceOptions
from beam_pipeline.dataset import manifest
from beam_pipeline.dataset.samples import to_rows, to_samples
from beam_pipeline.selection import checks
from beam_pipeline.selection.sample_stats import SampleStats
from beam_pipeline.sources import stages, tasks
from beam_pipeline.sources.containers.archives import index
from beam_pipeline.sources.joining import join, join_buckets
from beam_pipeline.sources.listing import FileBatch
from beam_pipeline.sources.listing.inventory import Inventories, Inventory
from beam_pipeline.sources.scan_result import ScanNote, ScanResult
from tests.support.images import encoded, photo, write

IMAGE = object()


@functools.cache
def _jpeg():
    return encoded(photo(0, (100, 50)))


def lay_out(root, files):
    """A value is text, bytes, JSON, or IMAGE for a photo of 100 x 50 pixels."""
    for name, content in files.items():
        if isinstance(content, dict | list):
            content = json.dumps(content)
        content = _jpeg() if content is IMAGE else content
        write(Path(root, name), content.encode() if isinstance(content, str) else content)
    return Path(root)


def images(*names):
    return dict.fromkeys(names, IMAGE)


def results(options):
    """All that reading gives before the join, in the order of the graph's steps."""
    listed, files, buckets = Inventories(), [], defaultdict(list)
    for item in tasks.exhaust(stages.ListInput(options)):
        listed.add(item) if isinstance(item, Inventory) else files.append(item)
    for item in (item for item in files if isinstance(item, index.UnpackedBatch)):
        for key, share in index.partition(item, listed).items():
            buckets[key].append(share)
    files += [item for pair in buckets.items() for item in index.write(*pair, options.unpacked)]
    mount = index.mounted((i for i in files if isinstance(i, index.Indexed)), options.unpacked)
    files = [item for item in files if not isinstance(item, index.UnpackedBatch | index.Indexed)]

    def read_on():
        sorter, *rest = stages.find_layout(listed, options, mount)
        for item in files + rest:
            for each in sorter.sort_out(item) if isinstance(item, FileBatch) else [item]:
                yield from tasks.exhaust(each) if isinstance(each, tasks.Task) else [each]

    return mount.serving(read_on)


def read(source, output="/nowhere/records", **options):
    """The samples by id, and the scan result. The join has one bucket."""
    options = Config(input=source, output=output, **options).view(SourceOptions)
    complete, batches, samples, scan_result = [], [], {}, ScanResult()
    partitioner = join_buckets.RowPartitioner(1)
    for item in results(options):
        batches.extend(partitioner.add(item)) if hasattr(item, "key") else complete.append(item)
    by_key = join_buckets.group_by_key(batch for _, batch in [*batches, *partitioner.flush()])
    listed = (to_samples(item) if isinstance(item, pa.Table) else [item] for item in complete)
    joined = [row for each in by_key for row in join.join(each, options, scan_result.diagnostics)]
    for item in itertools.chain(*listed, to_samples(manifest.from_dicts(joined))):
        if isinstance(item, ScanNote):
            scan_result.add(item)
        else:
            assert samples.setdefault(item.id, item) is item, f"{item.id} came twice"
    return dict(sorted(samples.items())), scan_result


def checked(source, output="/nowhere/records", **options):
    """Like `read`, but raises the stops that a run raises before it reads any image."""
    samples, scan_result = read(source, output, **options)
    stats = SampleStats()
    if samples:
        stats.add(to_rows(list(samples.values())))
    view = Config(input=source, output=output, **options).view(SelectionOptions)
    checks.stop_if_input_is_doubtful(stats, scan_result, view)
    return samples, scan_result


def shown(samples, field):
    return {name: getattr(sample, field) for name, sample in samples.items()}


def boxes(samples):
    """Each object as its class and its corners in pixels of a 100 x 50 image."""

    def corners(instance):
        scale = (100, 50, 100, 50) if instance.relative else (1, 1, 1, 1)
        return [round(edge * side, 3) for edge, side in zip(instance.box, scale, strict=True)]

    return {
        name: [(each.label, *corners(each)) for each in sample.objects]
        for name, sample in samples.items()
    }


def json_lines(*rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def voc_xml(*objects, size=(100, 50), extra=""):
    """Each object is a class and four corners."""
    template = (
        " <object>\n  <name>{}</name>{extra}\n  <bndbox><xmin>{}</xmin><ymin>{}</ymin>"
        "<xmax>{}</xmax><ymax>{}</ymax></bndbox>\n </object>\n"
    )
    return (
        "<annotation>\n <filename>stale.jpg</filename>\n"
        f" <size><width>{size[0]}</width><height>{size[1]}</height></size>\n"
        + "".join(template.format(*each, extra=extra) for each in objects)
        + "</annotation>\n"
    )


def coco(names, annotations, categories=("cat", "café"), size=(100, 50)):
    """Images and categories are numbered from 1. An annotation is of the first of each."""
    sides = {"width": size[0], "height": size[1]}
    return {
        "images": [{"id": n, "file_name": name} | sides for n, name in enumerate(names, start=1)],
        "annotations": [{"image_id": 1, "category_id": 1} | each for each in annotations],
        "categories": [
            {"id": n} | (each if isinstance(each, dict) else {"name": each})
            for n, each in enumerate(categories, start=1)
        ],
    }


# The same three images in each format. The first file of each is the one that holds the boxes.
TRUE_BOXES = {
    "a.jpg": [("cat", 10, 5, 60, 30), ("café", 20, 10, 90, 45)],
    "b.jpg": [("café", 0, 0, 50, 25)],
    "c.jpg": [],
}
_VERTEX_BOXES = [
    {"displayName": "cat", "xMin": "0.1", "yMin": "0.1", "xMax": "0.6", "yMax": "0.6"},
    {"displayName": "café", "xMin": 0.2, "yMin": 0.2, "xMax": 0.9, "yMax": 0.9},
    {"displayName": "café", "xMax": 0.5, "yMax": 0.5},
]
_COCO_BOXES = [
    {"bbox": [10, 5, 50, 25], "area": 625.5, "segmentation": [[10, 5, 60, 5, 60, 30]]},
    {"bbox": [0, 0, 50, 25], "image_id": 2, "category_id": 2, "keypoints": [5, 6, 2, 0, 0, 0]},
    {"bbox": [20, 10, 70, 35], "category_id": 2, "iscrowd": 1}
    | {"segmentation": {"size": [50, 100], "counts": [1010, 35, 3955]}},
]
_YOLO = {
    "a.txt": "0 0.35 0.35 0.5 0.5\n1.0 0.2 0.2 0.9 0.2 0.9 0.9\n",
    "b.txt": "1 0.25 0.25 0.5 0.5\n",
    "data.yaml": "path: /home/ann/pets\ntrain: .\nnc: 2\nnames:\n  0: cat\n  1: café\n",
}
_CVAT = """<?xml version="1.0"?>
<annotations>
  <version>1.1</version>
  <image id="0" name="a.jpg" width="100" height="50">
    <box label="cat" occluded="0" xtl="10.00" ytl="5.00" xbr="60.00" ybr="30.00"/>
    <polygon label="café" points="20.00,10.00;90.00,10.00;90.00,45.00"/>
  </image>
  <image id="1" name="b.jpg" width="100" height="50">
    <mask label="café" rle="0, 1250" left="0" top="0" width="50" height="25"/>
  </image>
  <image id="2" name="c.jpg" width="100" height="50"/>
</annotations>
"""


def labelme(*shapes, **more):
    """Each shape is a class, a type, points, and perhaps more members."""
    drawn = [
        {"label": label, "shape_type": kind, "points": points} | dict(*rest)
        for label, kind, points, *rest in shapes
    ]
    document = {"shapes": drawn, "imagePath": "stale.jpg", "imageHeight": 50, "imageWidth": 100}
    return json.dumps(document | more, ensure_ascii=False)


def label_studio_task(name, *results):
    """Each result is a type and its value."""
    sides = {"original_width": 100, "original_height": 50}
    made = [sides | {"type": kind, "value": value} for kind, value in results]
    return {"annotations": [{"result": made}], "data": {"image": f"/data/upload/1/0a1b2c3d-{name}"}}


def via_image(name, *regions):
    """Each region is its attributes and its shape."""
    made = [{"shape_attributes": shape, "region_attributes": given} for given, shape in regions]
    return {f"{name}123": {"filename": name, "size": 123, "regions": made, "file_attributes": {}}}


def _placed(x, y, width, height):
    return {"x": x, "y": y, "width": width, "height": height}


_LABEL_STUDIO = [
    label_studio_task(
        "a.jpg",
        ("rectanglelabels", _placed(10, 10, 50, 50) | {"rectanglelabels": ["cat"]}),
        ("polygonlabels", {"points": [[20, 20], [90, 20], [90, 90]], "polygonlabels": ["café"]}),
    ),
    label_studio_task(
        "b.jpg", ("rectanglelabels", _placed(0, 0, 50, 50) | {"rectanglelabels": ["café"]})
    ),
    label_studio_task("c.jpg"),
]
_TRIANGLE = {"name": "polygon", "all_points_x": [20, 90, 90], "all_points_y": [10, 10, 45]}
_VIA = (
    via_image(
        "a.jpg",
        ({"animal": "cat"}, {"name": "rect"} | _placed(10, 5, 50, 25)),
        ({"animal": "café"}, _TRIANGLE),
    )
    | via_image("b.jpg", ({"animal": "café"}, {"name": "rect"} | _placed(0, 0, 50, 25)))
    | via_image("c.jpg")
)
_CREATE_ML = [
    {
        "image": "a.jpg",
        "annotations": [
            {"label": "cat", "coordinates": _placed(35, 17.5, 50, 25)},
            {"label": "café", "coordinates": _placed(55, 27.5, 70, 35)},
        ],
    },
    {
        "image": "b.jpg",
        "annotations": [{"label": "café", "coordinates": _placed(25, 12.5, 50, 25)}],
    },
    {"image": "c.jpg", "annotations": []},
]
BOX_SETS = {
    "automl": {
        "boxes.csv": "TRAIN,a.jpg,cat,0.1,.1,,,0.6,0.6,,\n"
        "TRAIN,b.jpg,café,0,0,0.5,0,0.5,0.5,0,0.5\n"
        "TRAIN,c.jpg,,,,,,,,,\n"
        "TRAIN,a.jpg,café,0.2,0.2,,,0.9,0.9,,\n"
    },
    "table": {
        "boxes.csv": "filename,width,height,class,xmin,ymin,xmax,ymax\n"
        "a.jpg,100,50,cat,10,5,60.0,30\n"
        "b.jpg,100,50,café,0,0,50,25\n"
        "c.jpg,100,50,,,,,\n"
        "a.jpg,100,50,café,20,10,90,45.0\n"
    },
    "hugging_face": {
        "metadata.jsonl": json_lines(
            {
                "file_name": "a.jpg",
                "objects": {"bbox": [[10, 5, 50, 25], [20, 10, 70, 35]], "label": ["cat", "café"]},
            },
            {"file_name": "b.jpg", "objects": [{"bbox": [0, 0, 50, 25], "label": "café"}]},
            {"file_name": "c.jpg", "objects": {"bbox": [], "label": []}},
        )
    },
    "vertex": {
        "boxes.jsonl": json_lines(
            {"imageGcsUri": "a.jpg", "boundingBoxAnnotations": _VERTEX_BOXES[:2]},
            {"imageGcsUri": "b", "boundingBoxAnnotations": _VERTEX_BOXES[2:]},
            {"imageGcsUri": "c.jpg"},
        )
    },
    "coco": {"boxes.json": json.dumps(coco(TRUE_BOXES, _COCO_BOXES), ensure_ascii=False)},
    "voc": {name[0] + ".xml": voc_xml(*objects) for name, objects in TRUE_BOXES.items()},
    "yolo": _YOLO,
    "yolo_yaml": dict(reversed(_YOLO.items())),
    "cvat": {"annotations.xml": _CVAT},
    "labelme": {
        "a.json": labelme(
            ("cat", "rectangle", [[60, 30], [10, 5]]),
            ("café", "polygon", [[20, 10], [90, 10], [90, 45]]),
        ),
        "b.json": labelme(("café", "rectangle", [[0, 0], [50, 25]])),
        "c.json": labelme(),
    },
    "label_studio": {"project-1.json": json.dumps(_LABEL_STUDIO, ensure_ascii=False)},
    "via": {"via_region_data.json": json.dumps(_VIA, ensure_ascii=False)},
    "createml": {"_annotations.createml.json": json.dumps(_CREATE_ML, ensure_ascii=False)},
}
# Formats without boxes: the files, the field that they fill, and its value for a and b.
TEXT_SETS = {
    "lists": ({"list.txt": "a.jpg cat\nb.jpg café\n"}, "labels", [("cat",), ("café",)]),
    "webdataset": (
        {"a.cls": "tabby cat", "b.cls": "café\n"},
        "labels",
        [("tabby cat",), ("café",)],
    ),
    "captions": (
        {"a.txt": "A cat.\nIt sleeps.\n", "b.txt": "Un café"},
        "captions",
        [("A cat.", "It sleeps."), ("Un café",)],
    ),
}


def box_set(root, name):
    """The folder, and the options that it needs."""
    options = {"box_format": "xywh"} if name == "hugging_face" else {}
    return lay_out(root, BOX_SETS[name] | images(*TRUE_BOXES)), options


def classes_in(sample):
    """Its labels, and then the classes of its boxes."""
    return tuple(dict.fromkeys([*sample.labels, *(box.label for box in sample.objects)]))
