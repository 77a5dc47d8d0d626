"""The manual's commands and code run, its links lead somewhere, and its generated page is fresh."""

import re
import runpy
from pathlib import Path

import pytest

from beam_pipeline import convert, stops
from tests.support.images import draw_folders, encoded, photo, write
from tests.support.manual import blocks
from tests.support.records import read_stats

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_options_page_is_fresh():
    generator = runpy.run_path(str(ROOT / "scripts/make_options_page.py"))
    assert generator["PAGE"].read_text() == generator["page"](), "run scripts/regenerate.sh"


def prose_of(page):
    """The page without its code blocks, in which a comment would look like a heading."""
    return re.sub(r"(?ms)^```.*?^```$", "", page.read_text())


def anchors_of(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose_of(page))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def leads_somewhere(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors_of(target))


@pytest.mark.parametrize(
    "page", [*PAGES, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name
)
def test_links(page):
    links = re.findall(r"\]\((?!http)([^)]*)\)", prose_of(page))
    assert [link for link in links if not leads_somewhere(link, page)] == []
    assert page.parent == ROOT or f"docs/{page.name}" in PAGES[0].read_text()


def test_the_pages_that_the_code_names_exist():
    source = "".join(path.read_text() for path in ROOT.glob("beam_pipeline/**/*.py"))
    links = set(re.findall(r"docs/[\w-]+\.md(?:#[\w-]+)?", source))
    assert links
    assert [link for link in links if not leads_somewhere(link, PAGES[0])] == []


def test_every_stop_is_in_the_manual_and_can_be_accepted():
    source = "".join(path.read_text() for path in ROOT.glob("beam_pipeline/**/*.py"))
    constants = "STOP_NAME|UNREAD_ANNOTATIONS|SIMILAR_IMAGES"
    offered = re.findall(rf'(?:accepting\(|Doubt\(\s*name=|(?:{constants}) = )"(\w+)"', source)
    described = re.findall(r"(?m)^\| `(\w+)` \|", (ROOT / "docs/troubleshooting.md").read_text())
    assert set(offered) == set(described) == set(stops.NAMES)


@pytest.mark.slow
def test_the_api_examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    draw_folders("photos", {"cats": 10, "dogs": 5})
    for code in blocks("api.md", "python"):
        exec(code, {})
    assert read_stats("records")["splits"]["train"]["count"] == 12
    assert read_stats("without_dogs")["classes"] == ["cats"]


def test_the_manifest_queries(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = draw_folders("photos", {"train/cats": 3, "valid/cats": 1})
    write(source / "train/dogs/small.jpg", encoded(photo(size=(20, 30))))
    write(source / "train/dogs/bad.jpg", b"bad")
    write(source / "train/cats/copy.jpg", (source / "valid/cats/000.jpg").read_bytes())
    convert(source, "records", max_rejected=1)
    found = {}
    for code in blocks("manifest.md", "python"):
        exec(code, found)
    assert found["left_out"].id.tolist() == ["train/dogs/bad.jpg"]
    assert found["sizes"].values.tolist() == [["dogs", 1, 20], ["cats", 5, 48]]
    assert found["leaks"].values.tolist() == [
        ["train/cats/copy.jpg", "valid/cats/000.jpg", "validation"]
    ]
