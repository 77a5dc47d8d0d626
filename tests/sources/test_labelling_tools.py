"""What is particular to each tool's export. `test_formats_contract` has what they share."""

import base64
import json
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

from beam_pipeline import convert
from beam_pipeline.errors import DataError
from tests.support.annotated import (
    BOX_SETS,
    TRUE_BOXES,
    box_set,
    boxes,
    checked,
    images,
    label_studio_task,
    labelme,
    lay_out,
    read,
    shown,
    via_image,
)
from tests.support.images import encoded
from tests.support.records import pixels, read_records

A = images("a.jpg")
RECTANGLE = {"x": 10, "y": 10, "width": 20, "height": 20}


def cvat(shapes, attributes="", meta=""):
    image = f'<image name="a.jpg" width="100" height="50" {attributes}>\n{shapes}</image>'
    return {"annotations.xml": f"<annotations>\n<meta>{meta}</meta>\n{image}</annotations>"}


def studio(*results):
    return {"export.json": [label_studio_task("a.jpg", *results)]}


def via(*regions):
    return {"via.json": via_image("a.jpg", *regions)}


def stored_masks(folder):
    convert(folder, folder.parent / "records", include="masks")
    return [
        pixels({"image/encoded": [mask]})[..., 0] > 0
        for record in read_records(folder.parent / "records")
        for mask in record.get("image/object/mask", [])
    ]


@pytest.mark.parametrize(
    ("files", "corners"),
    [
        (cvat('<ellipse label="x" cx="50" cy="25" rx="20" ry="10"/>'), (30, 15, 70, 35)),
        (
            cvat('<box label="x" xtl="30" ytl="20" xbr="70" ybr="30" rotation="90"/>'),
            (45, 5, 55, 45),
        ),
        ({"a.json": labelme(("x", "circle", [[50, 25], [53, 29]]))}, (45, 20, 55, 30)),
        ({"a.json": labelme(("x", None, [[1, 2], [9, 2], [5, 8]]))}, (1, 2, 9, 8)),
        (via(({"class": "x"}, {"name": "circle", "cx": 50, "cy": 25, "r": 5})), (45, 20, 55, 30)),
        (
            via(
                (
                    {"a": "x"},
                    {"name": "ellipse", "cx": 50, "cy": 25, "rx": 20, "ry": 5, "theta": np.pi / 2},
                )
            ),
            (45, 5, 55, 45),
        ),
        # 20 x 10 pixels, turned clockwise about its top left corner at (10, 5).
        (
            studio(("rectanglelabels", RECTANGLE | {"rotation": 90, "rectanglelabels": ["x"]})),
            (0, 5, 10, 25),
        ),
        (
            studio(
                (
                    "ellipselabels",
                    {"x": 50, "y": 50, "radiusX": 10, "radiusY": 10, "ellipselabels": ["x"]},
                )
            ),
            (40, 20, 60, 30),
        ),
    ],
)
def test_a_shape_gets_its_enclosing_box(tmp_path, files, corners):
    assert boxes(read(lay_out(tmp_path, files | A))[0]) == {"a.jpg": [("x", *corners)]}


@pytest.mark.parametrize(
    ("files", "kind"),
    [
        (cvat('<polyline label="x" points="1,2;3,4"/>'), "polyline"),
        ({"a.json": labelme(("x", "point", [[1, 2]]))}, "point"),
        ({"a.json": labelme(("__ignore__", "rectangle", [[1, 2], [3, 4]]))}, "ignored"),
        (via(({}, {"name": "point", "cx": 1, "cy": 2})), "point"),
        (studio(("brushlabels", {"rle": [1], "brushlabels": ["x"]})), "brush"),
    ],
)
def test_a_shape_that_is_left_out_is_counted(tmp_path, files, kind):
    samples, scan_result = read(lay_out(tmp_path, files | A))
    assert boxes(samples) == {"a.jpg": []}
    assert scan_result.diagnostics.repairs == {f"shape_left_out_{kind}": 1}


@pytest.mark.parametrize(
    "files",
    [
        cvat('<tag label="x"/>'),
        {"a.json": labelme(flags={"x": True, "y": False})},
        studio(("choices", {"choices": ["x"]})),
        {"via.json": {"a": {"filename": "a.jpg", "file_attributes": {"class": "x", "note": "y"}}}},
        {"labels.json": {"a.jpg": "x"}},
        {"labels.json": {"a.jpg": ["x"]}},
        {"train.txt": "a.jpg x\r\n"},
    ],
)
def test_the_label_of_a_whole_image(tmp_path, files):
    assert shown(read(lay_out(tmp_path, files | A))[0], "labels") == {"a.jpg": ("x",)}


@pytest.mark.parametrize("tool", ["cvat", "labelme"])
def test_a_painted_mask_is_stored_pixel_for_pixel(tmp_path, tool):
    patch = np.array([[0, 1, 1], [1, 0, 0]], bool)
    png = base64.b64encode(encoded(Image.fromarray(patch), "PNG")).decode()
    files = {
        "cvat": cvat('<mask label="x" rle="1, 3, 2" left="7" top="4" width="3" height="2"/>'),
        "labelme": {"a.json": labelme(("x", "mask", [[7, 4], [9, 5]], {"mask": png}))},
    }
    [mask] = stored_masks(lay_out(tmp_path / "in", files[tool] | A))
    assert np.argwhere(mask).tolist() == [[4, 8], [4, 9], [5, 7]]


def test_cvat_keeps_its_subset_and_the_order_of_its_labels(tmp_path):
    meta = (
        "<task><labels><label><name>z</name></label><label><name>x</name></label></labels></task>"
    )
    samples, scan_result = read(
        lay_out(tmp_path, cvat('<tag label="x"/>', 'subset="Test"', meta) | A)
    )
    assert (samples["a.jpg"].split, scan_result.metadata.declared_classes) == (
        "test",
        {"z": 0, "x": 1},
    )


def test_labelme_joins_the_parts_of_a_group(tmp_path):
    parts = [("x", "rectangle", [[x, 5], [x + 10, 9]], {"group_id": 0}) for x in (10, 50)]
    samples, _ = read(lay_out(tmp_path, {"a.json": labelme(*parts)} | A))
    assert boxes(samples) == {"a.jpg": [("x", 10, 5, 60, 9)]}


def test_label_studio_takes_the_last_annotation_that_was_not_cancelled(tmp_path):
    made = [label_studio_task("a.jpg", ("choices", {"choices": [name]})) for name in "xyz"]
    task = made[0] | {"annotations": [each["annotations"][0] for each in made]}
    task["annotations"][2]["was_cancelled"] = True
    samples, scan_result = read(lay_out(tmp_path, {"export.json": [task]} | A))
    assert samples["a.jpg"].labels == ("y",)
    assert scan_result.diagnostics.repairs == {"earlier_annotation_left_out": 1}


def test_label_studio_takes_the_ground_truth_before_a_later_annotation(tmp_path):
    task = label_studio_task("a.jpg", ("rectanglelabels", RECTANGLE | {"rectanglelabels": ["x"]}))
    task["annotations"] = [task["annotations"][0] | {"ground_truth": True}, {"result": []}]
    samples, _ = read(lay_out(tmp_path, {"export.json": [task]} | A))
    assert boxes(samples) == {"a.jpg": [("x", 10, 5, 30, 15)]}


def test_label_studio_leaves_out_and_lists_the_tasks_that_nobody_finished(tmp_path):
    tasks = [label_studio_task(f"{name}.jpg") for name in "abc"]
    tasks[1]["annotations"][0]["was_cancelled"] = True
    tasks[2]["annotations"] = []
    files = {"export.json": tasks} | images("a.jpg", "b.jpg", "c.jpg")
    samples, scan_result = checked(lay_out(tmp_path, files))
    assert boxes(samples) == {"a.jpg": []}
    assert scan_result.diagnostics.ignored_files == [
        (str(tmp_path / name), "task without annotation") for name in ("b.jpg", "c.jpg")
    ]


@pytest.mark.parametrize("repeats_the_shape", [True, False])
@pytest.mark.parametrize(
    ("kind", "shape"),
    [("rectanglelabels", RECTANGLE), ("polygonlabels", {"points": [[10, 10], [30, 10], [30, 30]]})],
)
def test_label_studio_keeps_answers_about_a_region_off_the_image(
    tmp_path, kind, shape, repeats_the_shape
):
    place = shape if repeats_the_shape else {}
    task = label_studio_task(
        "a.jpg",
        (kind, shape | {kind: ["x"]}),
        ("choices", place | {"choices": ["hidden"]}),
        ("textarea", place | {"text": ["a dent"]}),
        ("choices", {"choices": ["day"]}),
    )
    for result, region in zip(task["annotations"][0]["result"], "rrri", strict=True):
        result["id"] = region
    samples, _ = checked(lay_out(tmp_path, {"export.json": [task]} | A))
    assert boxes(samples) == {"a.jpg": [("x", 10, 5, 30, 15)]}
    assert (samples["a.jpg"].labels, samples["a.jpg"].captions) == (("day",), ())


@pytest.mark.parametrize(
    ("xs", "ys", "expected"),
    [
        ([10, 60, 60, 10], [5, 5, 30, 5], [("x", 10, 5, 60, 30)]),
        ([10, 60, 60, 10, 11], [5, 5, 30, 30, 8], [("x", 10, 5, 60, 30)]),
        ([10, 30, 50, 60], [5, 9, 20, 30], []),
    ],
)
def test_a_via_polyline_is_a_polygon_if_it_is_closed(tmp_path, xs, ys, expected):
    line = {"name": "polyline", "all_points_x": xs, "all_points_y": ys}
    assert boxes(read(lay_out(tmp_path, via(({"class": "x"}, line)) | A))[0]) == {"a.jpg": expected}


def test_cvat_joins_a_group_of_one_label_and_keeps_crowds(tmp_path):
    def box(label, left, group, crowd="false"):
        return (
            f'<box label="{label}" xtl="{left}" ytl="5" xbr="{left + 10}" ybr="9" '
            f'group_id="{group}"><attribute name="is_crowd">{crowd}</attribute></box>'
        )

    drawn = [
        box("x", 10, 1),
        box("y", 20, 1),
        box("x", 50, 1),
        box("x", 0, 0, "true"),
        box("x", 70, 0),
    ]
    samples, _ = read(lay_out(tmp_path, cvat("".join(drawn)) | A))
    assert [(each.label, each.box, each.crowd) for each in samples["a.jpg"].objects] == [
        ("x", (10, 5, 60, 9), False),
        ("y", (20, 5, 30, 9), False),
        ("x", (0, 5, 10, 9), True),
        ("x", (70, 5, 80, 9), False),
    ]


def test_the_mask_of_a_cvat_group_covers_its_painted_and_outlined_parts(tmp_path):
    drawn = (
        '<mask label="x" group_id="2" rle="0, 6" left="7" top="4" width="3" height="2"/>'
        '<polygon label="x" group_id="2" points="20,10;30,10;30,20;20,20"/>'
        '<box label="x" group_id="2" xtl="7" ytl="4" xbr="30" ybr="20"/>'
    )
    expected = np.zeros((50, 100), bool)
    expected[4:6, 7:10] = expected[10:20, 20:30] = True
    [mask] = stored_masks(lay_out(tmp_path / "in", cvat(drawn) | A))
    assert np.array_equal(mask, expected)


def test_label_studio_finds_its_own_copies_of_the_images(tmp_path):
    files = studio(("choices", {"choices": ["x"]})) | images("images/0a1b2c3d-a.jpg")
    [sample] = read(lay_out(tmp_path, files))[0].values()
    assert sample.version and sample.labels == ("x",)


def test_a_via_project_reads_as_its_export(tmp_path):
    folder, _ = box_set(tmp_path, "via")
    [(name, text)] = BOX_SETS["via"].items()
    lay_out(folder, {name: {"_via_settings": {}, "_via_img_metadata": json.loads(text)}})
    assert boxes(read(folder)[0]) == TRUE_BOXES


def test_a_tools_own_file_gives_way_to_its_export(tmp_path):
    folder, _ = box_set(tmp_path, "yolo")
    assert read(lay_out(folder, BOX_SETS["labelme"]))[1].metadata.input_formats == {"yolo"}


def test_a_list_takes_names_for_its_numbers_and_spaces_in_its_paths(tmp_path):
    files = {"list.txt": "my a.jpg 1\nb.jpg 0\n"} | images("my a.jpg", "b.jpg")
    samples, _ = read(lay_out(tmp_path, files), class_names="cat,dog")
    assert shown(samples, "labels") == {"b.jpg": ("cat",), "my a.jpg": ("dog",)}


def test_an_image_without_a_caption_is_kept_and_a_readme_is_no_caption(tmp_path):
    files = {"a.txt": "A cat.", "README.txt": "My pets."} | images("a.jpg", "b.jpg")
    assert shown(read(lay_out(tmp_path, files))[0], "captions") == {
        "a.jpg": ("A cat.",),
        "b.jpg": (),
    }


def test_a_kitti_label_is_no_caption(tmp_path):
    files = {"a.txt": "Car 0.00 0 -1.58 587.01 173.33 614.12 200.12 1.65 1.67 3.64"} | A
    samples, _ = read(lay_out(tmp_path, files), accept="unread_annotations")
    assert shown(samples, "captions") == {"a.jpg": ()}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (cvat('<box label="x" xtl="a"/>'), r"annotations\.xml, line 4: .*xtl"),
        (
            cvat('<mask label="x" rle="1" left="0" top="0" width="3" height="2"/>'),
            "do not add up to its size of 3x2",
        ),
        ({"video.xml": "<annotations><meta/><track/></annotations>"}, "CVAT for video"),
        (
            {"a.json": labelme(("x", "mask", [[0, 0], [1, 1]], {"mask": "?"}))},
            r"a\.json.*not a PNG",
        ),
        (via(({"size": "s", "kind": "x"}, {"name": "rect"} | RECTANGLE)), "size or kind may be"),
        (studio((None, RECTANGLE)), r"export\.json.*no `type`"),
        ({"list.txt": "a.jpg x\nnonsense\n"}, r"list\.txt, line 2"),
    ],
)
def test_a_parse_error_is_named(tmp_path, files, message):
    with pytest.raises(DataError, match=message):
        read(lay_out(tmp_path, files | A))


@pytest.mark.parametrize(
    ("folder", "image_count", "object_count"),
    [("labelme/bbox_detection", 3, 9), ("labelme/classification", 2, 0), ("cvat_masks", 20, 313)],
)
def test_real_exports_give_their_counts(real_data, folder, image_count, object_count):
    samples, _ = read(real_data / "tools" / folder)
    assert (len(samples), sum(map(len, boxes(samples).values()))) == (image_count, object_count)


def test_real_cvat_masks_have_the_box_of_their_pixels(real_data):
    folder = real_data / "tools/cvat_masks"
    samples = {name.rpartition("/")[2]: sample for name, sample in read(folder)[0].items()}
    image = ElementTree.parse(next(folder.rglob("*.xml"))).find("image")
    shapes = [each for each in image if each.tag in ("box", "mask")]
    pairs = zip(shapes, samples[image.get("name")].objects, strict=True)
    masks = [(shape, box) for shape, box in pairs if shape.tag == "mask"]
    assert len(masks) > 5
    for shape, box in masks:
        x, y, width, height = (int(shape.get(key)) for key in ("left", "top", "width", "height"))
        runs = enumerate(shape.get("rle").split(","))
        data = b"".join(bytes([place % 2]) * int(run) for place, run in runs)
        left, top, right, bottom = Image.frombytes("L", (width, height), data).getbbox()
        assert box.box == (x + left, y + top, x + right, y + bottom)
