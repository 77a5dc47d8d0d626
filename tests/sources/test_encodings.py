"""Annotation text in the encodings that spreadsheets and editors save."""

import pytest

from beam_pipeline.errors import DataError, UsageError
from tests.support.annotated import BOX_SETS, TEXT_SETS, images, lay_out, read

WORDS = {
    "cp1252": "Käfer",
    "cp932": "ゴールデンレトリバー",
    "gb18030": "金毛寻回犬",
    "cp1251": "собака",
    "cp949": "강아지",
    "utf-16": "犬",
    "utf-16-le": "café",
    "utf-8": "é",
}
FILES = BOX_SETS | {name: files for name, (files, _, _) in TEXT_SETS.items()}


def words_read(folder, name, word, saved_as, **options):
    files = {
        path: text.replace("café", word).encode(saved_as) for path, text in FILES[name].items()
    }
    options |= {"box_format": "xywh"} if name == "hugging_face" else {}
    samples, found = read(lay_out(folder, files | images("a.jpg", "b.jpg", "c.jpg")), **options)
    return " ".join(samples["b.jpg"].classes + samples["b.jpg"].captions), found.diagnostics


@pytest.mark.parametrize("encoding", WORDS)
@pytest.mark.parametrize("name", FILES)
def test_every_reader_takes_every_encoding_and_says_which(tmp_path, name, encoding):
    text, diagnostics = words_read(tmp_path, name, WORDS[encoding], encoding)
    assert text.removeprefix("Un ") == WORDS[encoding]
    assert list(diagnostics.suspicious) == [f"encoded as {encoding}"] * ("utf" not in encoding)


@pytest.mark.parametrize("name", FILES)
def test_the_flag_overrules_and_draws_no_warning(tmp_path, name):
    text, diagnostics = words_read(tmp_path, name, "żółw", "cp1250", encoding="windows-1250")
    assert text.endswith("żółw") and not diagnostics.suspicious


def test_a_wrong_encoding_is_named(tmp_path):
    with pytest.raises(
        DataError, match=r"boxes\.json is not all in the encoding utf-8.\n.*--encoding"
    ):
        words_read(tmp_path, "coco", "café", "cp1252", encoding="utf8")
    with pytest.raises(UsageError, match="give an encoding"):
        read(tmp_path, encoding="rot13")
