import pytest

from beam_pipeline.errors import DataError
from tests.support.annotated import boxes, images, lay_out, read, shown, voc_xml

CAT = ("cat", 10, 5, 60, 30)
LINE = "0 0.35 0.35 0.5 0.5\n"
NAMES = "names: [cat, no]\n"


@pytest.mark.parametrize(
    ("xml", "image", "split"),
    [
        ("a.xml", "a.jpg", None),
        ("Annotations/a.xml", "JPEGImages/a.JPG", None),
        ("VOCdevkit/VOC2012/Annotations/a.xml", "VOCdevkit/VOC2012/JPEGImages/a.jpg", None),
        ("annotations/n01/a.xml", "images/n01/a.png", None),
        ("valid/a.b.xml", "valid/a.b.jpg", "validation"),
        ("test/annotations/a.xml", "test/images/a.jpg", "test"),
        ("annotations/a.xml", "images/test/a.jpg", "test"),
        ("xmls/a.jpg.xml", "shots/a.jpg", None),
    ],
)
def test_voc_layouts(tmp_path, xml, image, split):
    samples, scan_result = read(lay_out(tmp_path, {xml: voc_xml(CAT)} | images(image)))
    assert boxes(samples) == {image: [CAT]}
    assert (samples[image].split, scan_result.metadata.input_formats) == (split, {"voc"})


def test_voc_from_its_annotations_folder_or_with_images_elsewhere(tmp_path):
    lay_out(
        tmp_path, {"v/Annotations/a.xml": voc_xml(CAT)} | images("v/JPEGImages/a.jpg", "p/a.jpg")
    )
    assert boxes(read(tmp_path / "v/Annotations")[0]) == {"JPEGImages/a.jpg": [CAT]}
    assert boxes(read(tmp_path / "v", image_root=tmp_path / "p")[0]) == {"a.jpg": [CAT]}


def test_voc_splits(tmp_path):
    lists = {"train": "a\n", "val": "b\r\n", "trainval": "a\nb\n", "test": "c\n", "cat_val": "a 1"}
    files = {f"ImageSets/Main/{name}.txt": text for name, text in lists.items()}
    files |= {f"Annotations/{name}.xml": voc_xml(CAT) for name in "ab"}
    samples, scan_result = read(
        lay_out(tmp_path, files | images(*(f"JPEGImages/{n}.jpg" for n in "abcd")))
    )
    assert list(shown(samples, "split").values()) == ["train", "validation", "test"]
    assert scan_result.diagnostics.repairs == {"image_without_annotation_file": 1}
    assert scan_result.diagnostics.ignored == {"image without annotation": 1, ".txt": 1}


def test_voc_reads_an_objects_own_children(tmp_path):
    part = "<part><name>paw</name><bndbox><xmin>1</xmin><ymin>1</ymin></bndbox></part>"
    xml = voc_xml(("cat", 10.5, 5, 60, 30), size=(0, 0), extra=part + "<difficult>Yes</difficult>")
    [sample] = read(lay_out(tmp_path, {"a.xml": xml} | images("a.jpg")))[0].values()
    assert [(o.label, o.box, o.difficult) for o in sample.objects] == [
        ("cat", (10.5, 5, 60, 30), True)
    ]
    assert sample.declared is None


def test_voc_in_its_declared_encoding(tmp_path):
    xml = '<?xml version="1.0" encoding="GB2312"?>' + voc_xml(("猫", 10, 5, 60, 30))
    samples, _ = read(lay_out(tmp_path, {"a.xml": xml.encode("gb2312")} | images("a.jpg")))
    assert [box.label for box in samples["a.jpg"].objects] == ["猫"]


@pytest.mark.parametrize(
    ("xml", "cause"),
    [
        (voc_xml(CAT, ("cat", "x", 5, 6, 7)), "line 8: <xmin> is 'x'"),
        (voc_xml(CAT)[:-9], "line 8: it is not valid XML"),
        ('<!DOCTYPE a [<!ENTITY e "cat">]>' + voc_xml(("&e;", 1, 2, 3, 4)), "line 1: .*entity"),
        (
            '<!DOCTYPE a [<!ENTITY e SYSTEM "a.jpg">]>' + voc_xml(("&e;", 1, 2, 3, 4)),
            "line 1: .*entity",
        ),
        ("<annotation>" + "<a>" * 50_000, "line 1: .*nested"),
    ],
    ids=["number", "cut", "entity", "external entity", "nesting"],
)
def test_bad_xml(tmp_path, xml, cause):
    with pytest.raises(DataError, match=rf"a\.xml, {cause}"):
        read(lay_out(tmp_path, {"a.xml": xml} | images("a.jpg")))


@pytest.mark.parametrize(
    ("image", "label", "more", "split"),
    [
        (
            "images/val/a.jpg",
            "labels/val/a.txt",
            {"x.yml": NAMES + "val: images/val"},
            "validation",
        ),
        (
            "valid/images/a.jpg",
            "valid/labels/a.txt",
            {"d.yaml": NAMES + "val: ../valid/images"},
            "validation",
        ),
        (
            "images/s1/a.jpg",
            "labels/s1/a.txt",
            {"d.yaml": NAMES + "path: C:\\x\ntest: [images/s1]"},
            "test",
        ),
        (
            "valid/images/a.jpg",
            "valid/labels/a.txt",
            {"d.yaml": NAMES + "val: /gone/val"},
            "validation",
        ),
        (
            "images/x/images/a.jpg",
            "images/x/labels/a.txt",
            {"d.yaml": NAMES + "test: images/x/images"},
            "test",
        ),
        ("images/a.jpg", "labels/a.txt", {"d.yaml": NAMES + "train: images\nval: images"}, "train"),
        ("images/a.jpg", "labels/a.txt", {"labels/classes.txt": "cat\n"}, None),
        ("test/a.jpg", "test/a.txt", {"test/_darknet.labels": "cat\n"}, "test"),
        ("a.jpg", "a.txt", {"classes.txt": "cat\n", "README.txt": "Cats."}, None),
    ],
)
def test_yolo_layouts(tmp_path, image, label, more, split):
    empty = image.replace("a.jpg", "b.jpg")
    samples, scan_result = read(lay_out(tmp_path, images(image, empty) | {label: LINE} | more))
    assert boxes(samples) == {image: [CAT], empty: []}
    assert (samples[image].split, scan_result.metadata.input_formats) == (split, {"yolo"})


def test_yolo_lists_choose_the_images(tmp_path):
    files = {"d.yaml": NAMES + "train: t.txt\nval: v.txt", "t.txt": "./images/a.jpg\n"}
    files |= {"v.txt": "/content/pets/images/b.jpg\n"} | {f"labels/{n}.txt": LINE for n in "abc"}
    samples, scan_result = read(
        lay_out(tmp_path, files | images(*(f"images/{n}.jpg" for n in "abc")))
    )
    assert shown(samples, "split") == {"images/a.jpg": "train", "images/b.jpg": "validation"}
    assert list(boxes(samples).values()) == [[CAT], [CAT]]
    assert scan_result.diagnostics.ignored == {"image in no list": 1, ".txt": 1}
    assert scan_result.metadata.declared_classes == {"cat": 0, "no": 1}


def test_yolo_keypoints(tmp_path):
    files = {"d.yaml": NAMES + "kpt_shape: [2, 2]", "a.txt": LINE.strip() + " .2 .3 0 0"}
    samples, _ = read(lay_out(tmp_path, files | images("a.jpg")), include="keypoints")
    assert samples["a.jpg"].objects[0].keypoints == (0.2, 0.3, 2, 0, 0, 0)


def test_yaml_runs_no_code(tmp_path):
    mark = tmp_path / "ran"
    text = f'{NAMES}download: touch {mark}\nx: !!python/object/apply:os.mkdir ["{mark}"]'
    samples, _ = read(lay_out(tmp_path, {"d.yaml": text, "a.txt": LINE} | images("a.jpg")))
    assert boxes(samples) == {"a.jpg": [CAT]}
    assert not mark.exists()


def test_a_yaml_path_may_not_climb_out_unless_allowed(tmp_path):
    files = {"set/d.yaml": NAMES + "train: ../other/images", "other/labels/a.txt": LINE}
    lay_out(tmp_path, files | images("other/images/a.jpg"))
    with pytest.raises(DataError, match="--allow_outside_root"):
        read(tmp_path / "set")
    assert list(boxes(read(tmp_path / "set", allow_outside_root=True)[0]).values()) == [[CAT]]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("2 .5 .5 .1 .1", "class 2 has no name"),
        ("0.5 .5 .5 .1 .1", "not a whole number"),
        ("0 .5 .5 .1", "3 numbers follow"),
        ("0 .5 .5 .1 .1 97", "5 numbers follow"),
        ("0 .5 .5 nan .1", "not a number"),
    ],
)
def test_a_bad_yolo_line(tmp_path, line, cause):
    with pytest.raises(DataError, match=rf"a\.txt, line 2: .*{cause}"):
        read(lay_out(tmp_path, {"d.yaml": NAMES, "a.txt": LINE + line} | images("a.jpg")))


@pytest.mark.parametrize("stem", ["License_plate_1", "test", "readme_shot"])
def test_a_label_file_is_known_by_its_content_not_its_name(tmp_path, stem):
    files = {"d.yaml": NAMES, f"{stem}.txt": LINE} | images(f"{stem}.jpg")
    assert boxes(read(lay_out(tmp_path, files))[0]) == {f"{stem}.jpg": [CAT]}


def test_a_confidence_after_a_box_is_left_out(tmp_path):
    files = {"d.yaml": NAMES, "a.txt": LINE.strip() + " 0.97"} | images("a.jpg")
    samples, scan_result = read(lay_out(tmp_path, files))
    assert boxes(samples) == {"a.jpg": [CAT]}
    assert scan_result.diagnostics.repairs == {"confidence_left_out": 1}


def test_keypoints_are_not_taken_for_a_polygon(tmp_path):
    files = {"d.yaml": NAMES, "a.txt": LINE.strip() + " .2 .2 2 .4 .4 2"} | images("a.jpg")
    with pytest.raises(DataError, match=r"kpt_shape: \[2, 3\]"):
        read(lay_out(tmp_path, files))


BNDBOX = "<bndbox><xmin>10</xmin><ymin>5</ymin><xmax>60</xmax><ymax>30</ymax></bndbox>"
POLYGON = "<polygon><x1>10</x1><y1>5</y1><x2>60</x2><y2>5</y2><x3>10</x3><y3>30</y3></polygon>"
TURNED = "<robndbox><cx>35</cx><cy>17.5</cy><w>25</w><h>50</h><angle>1.5707963</angle></robndbox>"


@pytest.mark.parametrize(
    ("body", "count", "repair"),
    [
        (f"<objects><object><name>cat</name>{BNDBOX}</object></objects>", 1, None),
        (f"<object><name>cat</name>{BNDBOX * 2}</object>", 2, None),
        (f"<object><name>cat</name>{POLYGON}</object>", 1, "box_made_from_outline"),
        (f"<object><name>cat</name>{TURNED}</object>", 1, "box_made_from_outline"),
        ("<object> </object>", 0, "shape_left_out_empty"),
    ],
)
def test_other_ways_to_write_a_voc_object(tmp_path, body, count, repair):
    files = {"a.xml": f"<annotation>{body}</annotation>"} | images("a.jpg")
    samples, scan_result = read(lay_out(tmp_path, files))
    assert boxes(samples) == {"a.jpg": [("cat", 10, 5, 60, 30)] * count}
    assert list(scan_result.diagnostics.repairs) == [repair] * bool(repair)
