"""Random histories of an input, against a model that knows which file is which image."""

import itertools
import os
import random
from collections import Counter

import pytest

from beam_pipeline import convert, diff, update
from tests.support.images import write
from tests.support.records import read_stats
from tests.support.versions import counts, jpeg, stored

EDITS = ["add", "add", "copy", "delete", "edit", "move", "rename", "swap", "touch"]


class Week:
    """Changes some files, each at most once."""

    def __init__(self, rng, source, contents, numbers):
        self.rng, self.source, self.contents, self.numbers = rng, source, contents, numbers
        repeated = {seed for seed, count in Counter(contents.values()).items() if count > 1}
        # Of identical files, nothing can tell which one moved.
        self.free = sorted(name for name in contents if contents[name] not in repeated)
        rng.shuffle(self.free)
        # The old name of each file, and the files that copy an old one.
        self.was, self.copies = {name: name for name in contents}, {}
        self.expected, self.new_pixels = Counter(), 0
        self.written, self.edited = set(), set()

    def put(self, name, seed, was=None):
        write(self.source / name, jpeg(seed))
        self.contents[name] = seed
        self.written.add(name)
        if was:
            self.was[name] = was
            is_relabelled = name[0] != was[0]
            self.expected.update(relabelled=is_relabelled, renamed=name != was)

    def remove(self, name):
        (self.source / name).unlink()
        del self.was[name]
        return self.contents.pop(name)

    def new_name(self, classes="abcd"):
        return f"{self.rng.choice(classes)}/{next(self.numbers)}.jpg"

    def add(self):
        self.put(self.new_name(), next(self.numbers))
        self.expected["added"] += 1
        self.new_pixels += 1

    def copy(self):
        self.copies[name := self.new_name()] = (old := self.free.pop())
        self.put(name, self.contents[old])
        self.expected["added"] += 1

    def delete(self):
        self.remove(self.free.pop())
        self.expected["removed"] += 1

    def edit(self):
        self.put(name := self.free.pop(), next(self.numbers))
        self.edited.add(name)
        self.expected["changed"] += 1
        self.new_pixels += 1

    def move(self):
        old = self.free.pop()
        self.put(self.new_name(), self.remove(old), old)

    def rename(self):
        old = self.free.pop()
        self.put(self.new_name(old[0]), self.remove(old), old)

    def swap(self):
        a, b = self.free.pop(), self.free.pop()
        seeds = self.remove(a), self.remove(b)
        self.put(a, seeds[1], b)
        self.put(b, seeds[0], a)

    def touch(self):
        os.utime(self.source / (name := self.free.pop()), (1, next(self.numbers)))
        self.written.add(name)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_history(seed, tmp_path, work):
    rng, numbers, source = random.Random(seed), itertools.count(100), tmp_path / "in"
    contents = {f"{'bc'[n % 2]}/{n}.jpg": n for n in range(50)}
    for name, number in contents.items():
        write(source / name, jpeg(number))
    split_options = [
        {"splits": "train:0.6,val:0.2,test:0.2"},
        {"splits": "train:0.8,test:0.2", "folds": 2},
        {},
    ]
    pixels = {"image_size": [16, 8][: 1 + seed % 2], "quality": 90}
    convert(source, folder := tmp_path / "0", num_shards=3, **pixels, **split_options[seed])
    before, classes = stored(folder), ["b", "c"]
    used_ids = {each.source_id for each in before.values()}

    for step in range(1, 7):
        week = Week(rng, source, contents, numbers)
        for name in ["add", *rng.choices(EDITS, k=rng.randrange(8))]:
            getattr(week, name)()
        options = rng.choice([{}, {}, {"num_shards": step}, {"seed": step}, {"quality": 60 + step}])
        options |= {"append": rng.random() < 0.4}
        pixels["quality"] = options.get("quality", pixels["quality"])
        output = rng.choice([folder, tmp_path / str(step)])
        work.clear()
        stats = update(folder, output, **options)
        read, decoded, after = work.names(source), len(work.decoded), stored(output)

        assert after.keys() == contents.keys()
        classes += sorted({name[0] for name in contents} - set(classes))
        assert stats.classes == classes
        assert all(each.labels == [classes.index(name[0])] for name, each in after.items())
        for name, old in week.was.items():
            kept = 2 if "quality" in options or name in week.edited else 3
            assert after[name][:kept] == before[old][:kept]
        assert all(after[name].split == before[old].split for name, old in week.copies.items())
        new_ids = [after[name].source_id for name in after.keys() - week.was.keys()]
        assert len(set(new_ids) - used_ids) == len(new_ids)
        if "quality" not in options:
            assert (read, decoded) == (week.written, week.new_pixels)
        if "quality" in options:
            # Every stored image changes.
            week.expected["changed"] = len(week.was)
        else:
            differing = sum(week.expected[name] for name in ("added", "changed", "relabelled"))
            week.expected["unchanged"] = len(after) - differing
        assert counts(stats.changes.model_copy(update={"new_classes": []})) == +week.expected
        if output != folder:
            assert stored(folder) == before
            assert diff(folder, output).model_dump().items() >= stats.changes.model_dump().items()
        before, folder = after, output
        used_ids.update(new_ids)

    convert(source, tmp_path / "fresh", **pixels)
    fresh = stored(tmp_path / "fresh")
    assert all(fresh[name].picture == before[name].picture for name in fresh)
    for key in ("counts", "sizes", "sources", "features", "bytes_in", "repairs"):
        assert read_stats(folder)[key] == read_stats(tmp_path / "fresh")[key]


class Memory:
    """A model of what a data set must remember. Each image is a number, the seed of its pixels."""

    def __init__(self, rng, source):
        self.rng, self.source, self.numbers = rng, source, itertools.count()
        # The file of each image that is in the input, and the images that have left it.
        self.files, self.away = {}, []
        # The line of the list that excludes an image, and the classes that are dropped.
        self.excluded, self.dropped = {}, set()
        # The split and the source id with which each image was first written.
        self.known = {}

    def put(self, image, name=None):
        self.files[image] = name or f"{'abc'[image % 3]}/{next(self.numbers)}.jpg"
        write(self.source / self.files[image], jpeg(image))

    def some(self, images, most=3):
        return self.rng.sample(sorted(images), min(len(images), self.rng.randint(1, most)))

    def add(self):
        for _ in range(3):
            self.put(next(self.numbers))

    def leave(self):
        for image in self.some(self.files):
            (self.source / self.files[image]).unlink()
            self.away.append((image, self.files.pop(image)))

    def come_back(self):
        for pair in self.some(self.away):
            self.away.remove(pair)
            self.put(pair[0], self.rng.choice([pair[1], None]))

    def rename(self):
        # An image that was never written, nor excluded, has no hash by which to know it.
        for image in self.some(self.files.keys() & self.known.keys(), 6):
            (self.source / self.files[image]).unlink()
            self.put(image)

    def exclude(self):
        for image in self.some(self.files.keys() & self.known.keys() - self.excluded.keys()):
            self.excluded[image] = self.files[image]

    def readmit(self):
        for image in self.some(self.excluded):
            del self.excluded[image]

    def edit_classes(self):
        self.dropped ^= {self.rng.choice("ab")}

    def expected(self):
        wanted = self.files.keys() - self.excluded.keys()
        return {self.files[n]: n for n in wanted if self.files[n][0] not in self.dropped}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_history_of_images_that_go_and_come_back(seed, tmp_path):
    model = Memory(rng := random.Random(seed), tmp_path / "in")
    for _ in range(14):
        model.add()
    out, listed = tmp_path / "out", write(tmp_path / "excluded.txt", b"")
    split_options = [{"splits": "train:0.4,val:0.3,test:0.3"}, {"folds": 3}][seed % 2]
    convert(model.source, out, image_size=8, exclude=listed, **split_options)
    steps = ["add", "leave", "come_back", "rename", "exclude", "readmit", "edit_classes"]

    for _ in range(10):
        after, expected = stored(out), model.expected()
        assert after.keys() == expected.keys()
        for name, image in expected.items():
            assert model.known.setdefault(image, after[name][:2]) == after[name][:2], name
            assert after[name].labels == [image % 3]
        assert len({source_id for _, source_id in model.known.values()}) == len(model.known)

        # An id is listed while its image has it, so exclusions come after the files have moved.
        for step in sorted(rng.sample(steps, 3), key=steps.index):
            getattr(model, step)()
        listed.write_text("\n".join(model.excluded.values()))
        update(out, drop_classes=",".join(model.dropped), append=rng.random() < 0.3)
