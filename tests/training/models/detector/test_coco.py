import numpy as np
import pytest

from beam_pipeline.training.models.detector import coco

# A source of 400x100, halved and centred on 200x100.
EXAMPLE = {
    "image": np.zeros((100, 200, 3)),
    "source_id": np.int64(7),
    "source_size": np.array([400, 100]),
    "scale": np.array([0.5, 0.5]),
    "offset": np.array([0, 25]),
}
NAMES = {1: "cat", 5: "dog"}


def box(bbox, category=1, **more):
    return {"image_id": 7, "category_id": category, "bbox": bbox} | more


def test_results_are_in_the_source_and_never_in_its_padding():
    found = {
        "boxes": np.array([[0.3, 0.1, 0.5, 0.4], [0, 0, 0.2, 1], [0.6, 0.5, 1, 1], [0, 0, 0, 0]]),
        "scores": np.array([0.9, 0.8, 0.7, 0]),
        "classes": np.array([1, 0, 0, -1]),
    }
    assert coco.results(EXAMPLE, found, [1, 5]) == [
        box([40, 10, 120, 40], 5, score=0.9),
        box([200, 70, 200, 30], 1, score=0.7),
    ]


@pytest.mark.parametrize(("crowd", "ap50"), [(True, 1), (False, 0.25)])
def test_a_crowd_is_neither_missed_nor_a_false_alarm(crowd, ap50):
    example = EXAMPLE | {
        "boxes": np.array([[0.25, 0, 0.35, 0.05], [0.25, 0.5, 0.75, 1]]),
        "box_labels": np.array([0, 0]),
        "is_crowd": np.array([False, crowd]),
    }
    found = [box([300, 10, 20, 20], score=0.9), box([0, 0, 20, 20], score=0.8)]
    scores = coco.scores(coco.truth(example, [1, 5]), found, NAMES)
    assert scores["ap50"] == pytest.approx(ap50, abs=0.005)
    assert scores["ap50_by_class"] == {"cat": scores["ap50"], "dog": None}


def test_finding_nothing_scores_zero():
    assert coco.scores([box([0, 0, 9, 9])], [], NAMES)["ap"] == 0


@pytest.mark.parametrize("found", [[], [box([0, 0, 9, 9], score=0.5)]])
def test_with_nothing_to_find_there_is_no_score(found):
    assert coco.scores([], found, NAMES)["ap"] is None
