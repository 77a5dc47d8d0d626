import csv
import json
import shutil

import numpy as np
import pytest
from PIL import Image

from beam_pipeline import audit, convert, update
from beam_pipeline.curation import near, nearest
from beam_pipeline.curation.embeddings import Embeddings
from beam_pipeline.dataset import manifest
from beam_pipeline.tools.audit import neighbours
from tests.support.annotated import coco, lay_out
from tests.support.images import encoded, write
from tests.support.planted import PLANTED, draw_planted, scene
from tests.support.records import read_manifest, read_stats


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    root = tmp_path_factory.mktemp("planted")
    convert(draw_planted(root / "in"), root / "out")
    return root / "out"


def pairs(result, issues=("duplicate", "near_duplicate", "leak")):
    return {frozenset((each.id, each.other)) for each in result.suspects if each.issue in issues}


def test_audit_lists_what_was_planted_from_the_manifest_alone(planted, tmp_path, cli, work):
    result = cli("audit", planted, "--output", tmp_path / "suspects.csv")
    header, *rows = csv.reader((tmp_path / "suspects.csv").read_text().splitlines())
    assert header == ["id", "split", "issue", "score", "other"]
    assert {(row[0], row[2]): row[4] for row in rows} == PLANTED
    assert "Suspects: 9 of 17 images" in result.stdout
    assert not work.decoded and not work.names(planted, ".tfrecord")


def test_a_set_without_a_manifest_is_audited_from_its_records(planted, tmp_path):
    shutil.copytree(planted, old := tmp_path / "old", ignore=shutil.ignore_patterns("manifest"))
    (old / "stats.json").write_text(json.dumps(read_stats(old) | {"manifest": []}))
    assert {(each.id, each.issue): each.other for each in audit(old).suspects} == PLANTED


def test_where_lists_only_matches_but_compares_them_with_all_images(planted, tmp_path, cli):
    result = audit(planted, where="id LIKE 'train/cats/%'")
    expected = {key: other for key, other in PLANTED.items() if key[0].startswith("train/cats/")}
    assert {(each.id, each.issue): each.other for each in result.suspects} == expected
    assert (result.images, result.label_conflicts, sum(result.counts.values())) == (5, 0, 2)
    # The image is tiny among all images, and not among the matches.
    flags = ["--where", "source_width < 50", "--output", tmp_path / "suspects.csv", "--json"]
    summary = json.loads(cli("audit", planted, *flags).stdout)
    assert (summary["images"], summary["counts"]["tiny"]) == (1, 1)


def test_against_another_set(planted, tmp_path):
    write(tmp_path / "in/public.jpg", encoded(scene(7).resize((200, 150)).convert("L")))
    convert(tmp_path / "in", tmp_path / "public", image_size=32)
    result = audit(planted, against=tmp_path / "public")
    assert result.images == 17
    assert pairs(result) - pairs(audit(planted)) == {frozenset(("valid/dogs/7.jpg", "public.jpg"))}


def test_excluding_the_suspects_decodes_nothing_and_lasts(planted, tmp_path, work, cli):
    audit(planted, output=(listed := tmp_path / "suspects.csv"))
    stats = update(planted, clean := tmp_path / "clean", exclude=listed)
    assert "no image has" not in " ".join(stats.warnings)
    assert not work.decoded and not audit(clean, output=listed).suspects
    listed.write_text(listed.read_text() + "train/cats/3.png,train,blank,1,\n")
    assert "The nearest is train/cats/3.jpg" in " ".join(cli("update", clean).stderr.split())
    left_out = {name for name, row in read_manifest(clean).items() if row["reason"] == "excluded"}
    assert left_out == {name for name, _ in PLANTED}


def test_odd_boxes(tmp_path):
    boxes = [[[10, 10, 50, 30]], [[5, 5, 1, 1]], [[0, 20, 95, 2]], [[10, 10, 50, 30]] * 2]
    names = ["fine.jpg", "speck.jpg", "sliver.jpg", "twice.jpg"]
    objects = [
        {"image_id": n, "bbox": box} for n, in_image in enumerate(boxes, 1) for box in in_image
    ]
    files = {name: encoded(scene(n, (100, 50))) for n, name in enumerate(names)}
    lay_out(tmp_path / "in", files | {"boxes.json": json.dumps(coco(names, objects)).encode()})
    convert(tmp_path / "in/boxes.json", tmp_path / "out", image_size=32)
    assert {(each.id, each.issue) for each in audit(tmp_path / "out").suspects} == {
        (name, "odd_box") for name in names[1:]
    }


def test_flipped_labels_disagree_most_with_their_neighbours():
    rng = np.random.default_rng(0)
    truth = rng.integers(0, 4, 600)
    vectors = (rng.normal(size=(4, 32))[truth] + rng.normal(size=(600, 32))).astype(np.float32)
    labels = np.where(np.arange(600) < 30, (truth + 1) % 4, truth)
    embeddings = Embeddings(*vectors.shape)
    embeddings.put(np.arange(600), vectors)
    found = nearest.search(embeddings, np.arange(600))
    flagged = neighbours.vote(found, neighbours.Classes(labels, list("abcd")))
    assert set(flagged.rows[np.argsort(-flagged.scores)[:30]]) == set(range(30))
    assert flagged.likelier_classes[:30] == ["abcd"[label] for label in truth[:30]]


@pytest.mark.parametrize("seed", range(3))
def test_copies_are_grouped_among_unrelated_images_and_in_a_large_group(seed):
    rng = np.random.default_rng(seed)
    origins = np.concatenate([np.arange(3000), np.arange(200), np.full(2000, 2999)])
    bits = rng.integers(0, 2, (3000, 256), np.uint8)[origins]
    bits[3000:] ^= rng.random((2200, 256)) < 0.03
    known = {"colours": "A" * 256, "darkest": 0, "lightest": 255}
    rows = manifest.from_dicts([known | {"phash": np.packbits(b).tobytes().hex()} for b in bits])
    assert (near.find_copies(near.PerceptualHashes.of(rows)) == origins).all()


def test_mirrored_and_turned_copies_are_found_unless_their_classes_differ(tmp_path):
    files = {}
    for number, turn in enumerate(Image.Transpose):
        image = scene(number)
        files[f"left/{number}.jpg"] = encoded(image)
        files[f"left/{number}-copy.jpg"] = encoded(image.transpose(turn).reduce(2), quality=60)
        files[f"left/arrow{number}.jpg"] = encoded(scene(100 + number))
        files[f"right/arrow{number}.jpg"] = encoded(scene(100 + number).transpose(turn))
    source = lay_out(tmp_path / "in", files)
    convert(source, tmp_path / "out", image_size=16)
    copies = {f"left/{number}-copy.jpg": f"left/{number}.jpg" for number in range(7)}
    found = {each.id: each.other for each in audit(tmp_path / "out").suspects if each.other}
    assert found == copies
    update(tmp_path / "out", duplicates="drop_near")
    rows = read_manifest(tmp_path / "out")
    assert {name for name in rows if rows[name]["reason"]} == set(copies)


def test_a_mirrored_copy_leaks_from_a_set_with_other_class_names(tmp_path):
    mirrored = scene(1).transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    for name, image in {"cat": scene(1), "Katze": mirrored}.items():
        source = lay_out(tmp_path / name, {f"{name}/a.jpg": encoded(image)})
        convert(source, tmp_path / f"{name}-out", image_size=16, input_format="folders")
    assert audit(tmp_path / "cat-out", against=tmp_path / "Katze-out").counts["leak"] == 1


def test_real_photos_saved_again_or_turned_are_found_and_no_others(real_data, tmp_path):
    shutil.copytree(real_data / "flowers", source := tmp_path / "in")
    planted = set()
    for number, path in enumerate(sorted(source.glob("*/*.jpg"))[::4]):
        image, scale = Image.open(path).convert("RGB"), (1, 0.75, 0.5, 1.5)[number % 4]
        image = image.resize((round(image.width * scale), round(image.height * scale)))
        if number // 4 % 8:
            image = image.transpose(number // 4 % 8 - 1)
        copy = write(path.with_suffix(".copy.jpg"), encoded(image, quality=40 + number % 3 * 25))
        planted.add(frozenset(str(each.relative_to(source)) for each in (path, copy)))
    convert(source, tmp_path / "out", image_size=64)
    result = audit(tmp_path / "out")
    near_pairs = pairs(result, ["near_duplicate"])
    assert near_pairs <= planted and len(near_pairs) >= 0.97 * len(planted)
    assert len(result.suspects) - len(pairs(result)) <= 0.02 * result.images


def test_the_one_near_pair_of_the_blood_cells(real_data, tmp_path):
    convert(real_data / "voc_blood", tmp_path, image_size=64)
    (pair,) = pairs(audit(tmp_path))
    assert sorted(name[-9:-4] for name in pair) == ["00037", "00038"]
