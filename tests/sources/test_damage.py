"""Damaged annotation files give well-formed records, listed rejects or a clear error."""

import dataclasses
import json
import math
import os
import random
import re
from collections import Counter

import pytest

from beam_pipeline.config.convert import Config
from beam_pipeline.config.views import EncodeOptions, SelectionOptions
from beam_pipeline.dataset import example
from beam_pipeline.dataset.samples import to_rows
from beam_pipeline.encoding.spec import EncodeSpec
from beam_pipeline.errors import ShardwrightError
from beam_pipeline.sample import RejectedError
from beam_pipeline.selection.sample_stats import SampleStats
from beam_pipeline.selection.schema import decide_schema
from tests.support.annotated import BOX_SETS, TRUE_BOXES, box_set, boxes, lay_out, read
from tests.support.kernel import make_records

TRIES = int(os.environ.get("SHARDWRIGHT_DAMAGE_TRIES", "250"))
TOKENS = [
    *("", "-1", "0", "1e999", "1e14", "1e-320", "9" * 5000, "NaN", "null", "true", "[]", "{}"),
    *(
        "[[]]",
        '""',
        '"\\ud800"',
        '"',
        "'",
        ",",
        ";",
        "\n",
        "\0",
        "..",
        "/",
        "<",
        "&",
        "*a",
        "٣",
        "²",
    ),
]
VALUES = [
    None,
    True,
    -1,
    0,
    1e308,
    10**400,
    math.nan,
    "",
    "x",
    "/",
    [],
    {},
    [[]],
    [None],
    [{}],
    {"a": 1},
]


def damage_bytes(rng, text):
    data = bytearray(text.encode())
    start = rng.randrange(len(data))
    end = rng.choice([start + 1, start + rng.randrange(20), len(data)])
    data[start:end] = rng.choice([b"", rng.randbytes(end - start), data[start:end] * 2])
    return bytes(data)


def damage_token(rng, text):
    token = rng.choice(list(re.finditer(r'"[^"]*"|[\w.]+|\S', text)))
    return text[: token.start()] + rng.choice(TOKENS) + text[token.end() :]


def damage_value(rng, text):
    """The JSON stays valid, so that the damage gets past the parser."""
    if not text.startswith("{"):
        return damage_token(rng, damage_token(rng, text))
    rows = [json.loads(line) for line in text.splitlines()]
    holders = list(rows)
    for holder in holders:
        members = holder.values() if isinstance(holder, dict) else holder
        holders += [each for each in members if isinstance(each, dict | list) and each]
    holder = rng.choice(holders)
    key = rng.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
    if rng.random() < 0.2:
        del holder[key]
    else:
        holder[key] = rng.choice(VALUES)
    return "\n".join(map(json.dumps, rows))


def check_records(samples, scan_result, config):
    stats = SampleStats()
    stats.add(to_rows(list(samples.values())))
    spec = EncodeSpec(
        config.view(EncodeOptions), decide_schema(stats, scan_result, config.view(SelectionOptions))
    )
    for sample in samples.values():
        json.dumps(dataclasses.astuple(sample), allow_nan=False)
        if sample.problem or not sample.version:
            continue
        with open(sample.uri, "rb") as file:
            record = example.parse(make_records(sample, file.read(), spec)[0][0][12:-4])
        lists = {k: v for k, v in record.items() if "/object/" in k and "keypoint" not in k}
        assert len(set(map(len, lists.values()))) <= 1
        for axis in "xy":
            low, high = (record.get(f"image/object/bbox/{axis}{end}", []) for end in ("min", "max"))
            assert all(0 <= a < b <= 1 for a, b in zip(low, high, strict=True))
        assert all(0 <= area <= 16 * 16 for area in record.get("image/object/area", []))


@pytest.mark.parametrize("name", BOX_SETS)
@pytest.mark.slow
def test_damage(tmp_path, name):
    folder, options = box_set(tmp_path, name)
    options |= {"include": "labels,boxes,captions,masks,keypoints", "image_size": 16}
    config = Config(input=folder, output="/nowhere", **options)
    file, text = next(iter(BOX_SETS[name].items()))
    outcomes = Counter()
    for seed in range(TRIES):
        rng = random.Random(seed)
        damaged = rng.choice([damage_bytes, damage_token, damage_value])(rng, text)
        lay_out(folder, {file: damaged})
        try:
            samples, scan_result = read(folder, **options)
            check_records(samples, scan_result, config)
        except ShardwrightError as error:
            assert str(folder) in error.message and "\n" in error.message, damaged
            outcomes["error"] += 1
        except RejectedError:
            outcomes["reject"] += 1
        except Exception as error:
            raise AssertionError(f"seed {seed}: {damaged[:1000]!r}") from error
        else:
            outcomes["read"] += 1
            if name in ("voc", "yolo") and scan_result.metadata.input_formats == {name}:
                # The damaged file is another image's.
                assert boxes(samples)["b.jpg"] == TRUE_BOXES["b.jpg"]
    assert outcomes["error"] and outcomes["read"]
