"""Annotation text in the encodings that spreadsheets and editors save."""

import json
import re

import pytest

from beam_pipeline.errors import DataError, UsageError
from beam_pipeline.stops import StopError
from tests.support.annotated import BOX_SETS, TEXT_SETS, classes_in, images, lay_out, read
from tests.support.stops import way_with

UNICODE = {"utf-16": "犬", "utf-16-le": "café", "utf-8": "é"}
LEGACY = {
    "cp1252": "piña",
    "cp932": "三毛猫",
    "gb18030": "金毛寻回犬",
    "cp1251": "собака",
    "cp949": "강아지",
    "cp1250": "żółw",
    "cp1253": "σκύλος",
}
FILES = BOX_SETS | {name: files for name, (files, _, _) in TEXT_SETS.items()}


def words_read(folder, name, word, saved_as, **options):
    files = {
        path: text.replace("café", word).encode(saved_as) for path, text in FILES[name].items()
    }
    options |= {"box_format": "xywh"} if name == "hugging_face" else {}
    samples, scan_result = read(
        lay_out(folder, files | images("a.jpg", "b.jpg", "c.jpg")), **options
    )
    return " ".join(
        classes_in(samples["b.jpg"]) + samples["b.jpg"].captions
    ), scan_result.diagnostics


def offered_for(word, message):
    """The encoding that a stop offers under the line that shows this word."""
    return re.search(f"{word}.*\n.*--encoding=(.*)", message)[1]


@pytest.mark.parametrize("encoding", UNICODE)
@pytest.mark.parametrize("name", FILES)
def test_every_reader_takes_unicode_without_a_warning(tmp_path, name, encoding):
    text, diagnostics = words_read(tmp_path, name, UNICODE[encoding], encoding)
    assert text.removeprefix("Un ") == UNICODE[encoding]
    assert not diagnostics.suspicious


@pytest.mark.parametrize(
    ("name", "encoding"),
    [(name, "cp1252") for name in FILES]
    + [("lists", each) for each in LEGACY]
    + [("voc", "gb18030")],
)
def test_a_few_words_stop_the_run_and_their_encoding_is_offered(tmp_path, name, encoding):
    with pytest.raises(StopError) as stop:
        words_read(tmp_path, name, LEGACY[encoding], encoding)
    assert offered_for(LEGACY[encoding], stop.value.message) == encoding


def test_an_accent_far_into_a_file_stops_the_run(tmp_path):
    rows = "a.jpg,cat\n" * 3 + f"a.jpg,{'x' * 99}\n" * 2000 + "b.jpg,piña\n"
    with pytest.raises(StopError) as stop:
        read(lay_out(tmp_path, images("a.jpg", "b.jpg") | {"t.csv": rows.encode("cp1252")}))
    assert offered_for("b.jpg,piña", stop.value.message) == "cp1252"


def test_lists_of_splits_beside_class_folders_are_not_skipped(tmp_path):
    lists = {"train.txt": "x/a.jpg", "test.txt": "piña/b.jpg".encode("cp1252")}
    with pytest.raises(StopError, match=r"test\.txt"):
        read(lay_out(tmp_path, images("x/a.jpg", "piña/b.jpg") | lists))


def test_whole_sentences_are_detected(tmp_path):
    sentence = "犬が公園の芝生の上を走っています"
    files = images("a.jpg") | {"a.txt": sentence.encode("cp932")}
    samples, scan_result = read(lay_out(tmp_path, files))
    assert samples["a.jpg"].captions == (sentence,)
    assert list(scan_result.diagnostics.suspicious) == ["encoded as cp932"]


def test_the_printed_command_gives_the_right_class(tmp_path, cli):
    source = lay_out(tmp_path / "in", images("a.jpg") | {"t.csv": "a.jpg,piña".encode("cp1252")})
    stopped = cli("convert", source, tmp_path / "out")
    assert stopped.returncode == 1
    assert cli(*way_with("cp1252", stopped.stderr)).returncode == 0
    assert json.loads((tmp_path / "out/stats.json").read_text())["classes"] == ["piña"]


@pytest.mark.parametrize("name", FILES)
def test_the_flag_overrules_and_draws_no_warning(tmp_path, name):
    text, diagnostics = words_read(tmp_path, name, "żółw", "cp1250", encoding="windows-1250")
    assert text.endswith("żółw") and not diagnostics.suspicious


def test_a_wrong_encoding_is_named(tmp_path):
    with pytest.raises(
        DataError, match=r"(?s)boxes\.json is not all in the encoding utf-8.\n.*--encoding"
    ):
        words_read(tmp_path, "coco", "café", "cp1252", encoding="utf8")
    with pytest.raises(UsageError, match="give an encoding"):
        read(tmp_path, encoding="rot13")
