import csv
import io
import json
from urllib.parse import unquote

import numpy as np
import pytest
from PIL import Image

from beam_pipeline import convert, update
from tests.support.browser import Browser, find_chromium
from tests.support.images import draw_folders, encoded, photo, write
from tests.support.pages import HOSTILE
from tests.support.records import read_manifest

pytestmark = pytest.mark.slow
_OPEN_ALL = "document.querySelectorAll('details').forEach(each => each.open = true)"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if not find_chromium():
        pytest.skip("needs chromium on PATH")
    with Browser(tmp_path_factory.mktemp("profile")) as opened:
        yield opened


@pytest.fixture(params=["faulty", "annotated", "huge", "features"])
def page(request, report):
    report(folder := request.getfixturevalue(request.param))
    return folder / "report.html"


def pixels(browser, *clip):
    return np.asarray(Image.open(io.BytesIO(browser.screenshot(*clip))).convert("RGB"), int)


def test_it_shows_every_image_and_requests_nothing(browser, page):
    browser.open(page)
    urls = {event["request"]["url"] for event in browser.happened("Network.requestWillBeSent")}
    assert len([url for url in urls if not url.startswith("data:")]) == 1  # The page itself.
    # A request that the page's own policy blocked would be logged.
    assert not browser.happened("Log.entryAdded")
    assert not browser.happened("Runtime.exceptionThrown")
    assert browser.evaluate("[...document.images].every(image => image.naturalWidth > 0)")


@pytest.mark.parametrize("width", [360, 770])
def test_nothing_sticks_out_of_a_narrow_screen(browser, page, width):
    browser.open(page, width=width)
    browser.evaluate(_OPEN_ALL)
    assert browser.evaluate("document.documentElement.scrollWidth") == width
    spilling = "[...document.querySelectorAll('.card')].filter(c => c.scrollWidth > c.clientWidth)"
    assert browser.evaluate(f"{spilling}.length") == 0


def test_script_stays_text(browser, faulty, report):
    report(faulty)
    browser.open(faulty / "report.html")
    assert browser.evaluate("document.querySelectorAll('script, [onerror]').length") == 1
    names = browser.evaluate("[...document.querySelectorAll('.sheet b')].map(b => b.innerText)")
    assert set(HOSTILE[:3]) <= set(names)


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_light_and_dark(browser, faulty, report, scheme):
    report(faulty)
    browser.open(faulty / "report.html", scheme=scheme)
    header = pixels(browser, 0, 0, 600, 100).mean(axis=2)
    assert (np.median(header) > 128) == (scheme == "light")
    assert np.ptp(header) > 180  # The title stands out.


def test_a_mask_lies_on_its_object_until_it_is_switched_off(browser, annotated, report):
    report(annotated)
    browser.open(annotated / "report.html")
    frame = browser.evaluate("pictures.querySelector('.frame').getBoundingClientRect().toJSON()")

    def is_tinted(x, y):
        """At this pixel of the stored 200x200 image, which is grey."""
        point = frame["x"] + frame["width"] * x / 200, frame["y"] + frame["height"] * y / 200
        return np.ptp(pixels(browser, *point, 2, 2)[0, 0]) > 20

    assert is_tinted(110, 105) and not is_tinted(170, 120) and not is_tinted(50, 105)
    browser.evaluate("document.getElementById('show-masks').click()")
    assert not is_tinted(110, 105)


def test_a_click_enlarges_an_image_and_shows_its_id(browser, faulty, report):
    report(faulty)
    browser.open(faulty / "report.html")
    browser.evaluate("document.querySelector('#suspects img').click()")
    assert browser.evaluate("enlarged.innerText").strip() == "train/cats/007.jpg"
    assert browser.evaluate("enlarged.querySelector('img').clientWidth") > 500
    browser.evaluate("enlarged.click()")
    assert not browser.evaluate("enlarged.open")


def visible_ids(browser):
    shown = "[...pictures.querySelectorAll('.tick')].filter(box => box.checkVisibility())"
    return sorted(browser.evaluate(f"{shown}.map(box => JSON.parse(box.dataset.id))"))


def choose(browser, name, value):
    select = f"document.getElementById('{name}-filter')"
    browser.evaluate(f"{select}.value = {json.dumps(value)}")
    browser.evaluate(f"{select}.dispatchEvent(new Event('input', {{bubbles: true}}))")


def test_the_search_and_the_filters_narrow_the_sheets_together(browser, faulty, report):
    report(faulty)
    browser.open(faulty / "report.html")
    everything = visible_ids(browser)

    choose(browser, "split", "validation")
    assert visible_ids(browser) == [
        f"val/cats/{n}.jpg" for n in ["000", "001", "002", "003", "leak"]
    ]
    browser.type_into("#search", " LEAK cats")
    assert visible_ids(browser) == ["val/cats/leak.jpg"]
    assert browser.evaluate("shown.innerText") == f"1 of {len(everything)} on this page"
    assert "train" not in browser.evaluate("pictures.innerText").partition("on this page")[2]
    choose(browser, "class", "dogs")
    assert visible_ids(browser) == []

    browser.type_into("#search", " ")
    choose(browser, "split", "")
    for name in HOSTILE:
        choose(browser, "class", name)
        assert visible_ids(browser) == [f"train/{name}/000.jpg", f"train/{name}/001.jpg"]
    choose(browser, "class", "")
    assert visible_ids(browser) == everything


def test_a_filtered_image_shows_once_on_the_sheet_of_the_chosen_class(browser, tmp_path, report):
    draw_folders(tmp_path / "in", {"": 2})
    table = write(tmp_path / "in/labels.csv", b"TRAIN,000.jpg,sea,sky\nTRAIN,001.jpg,land\n")
    convert(table, tmp_path / "out")
    report(tmp_path / "out")
    browser.open(tmp_path / "out/report.html")
    headings = "[...pictures.querySelectorAll('h3 b')].filter(name => name.checkVisibility())"
    for name in ("sea", "sky"):
        choose(browser, "class", name)
        assert visible_ids(browser) == ["000.jpg"]
        assert browser.evaluate(f"{headings}.map(name => name.innerText)") == [name]


def test_the_page_of_a_condition_is_searched_by_any_caption(browser, annotated, report):
    report(annotated, "--where", f"id != '{HOSTILE[1]}{HOSTILE[3]}'")
    browser.open(annotated / "report.html", width=360)
    assert browser.evaluate("document.documentElement.scrollWidth") == 360
    assert visible_ids(browser) == ["a.png", "empty.png"]
    browser.type_into("#search", "nothing much")
    assert visible_ids(browser) == ["a.png"]


def test_ticked_images_are_saved_as_a_list_for_exclude(browser, tmp_path, report):
    names = ["=1+1.jpg", 'a, "b".jpg', "it's <b>é.jpg", "stays.jpg"]
    for number, name in enumerate(names):
        write(tmp_path / "in" / name, encoded(photo(number)))
    convert(tmp_path / "in", out := tmp_path / "out")
    report(out)
    browser.open(out / "report.html")
    browser.evaluate("document.querySelectorAll('#pictures .tick').forEach(box => box.click())")
    browser.evaluate("document.querySelector('[aria-label$=\"stays.jpg\"]').click()")
    assert browser.evaluate("basket.innerText").startswith("3 ticked")
    browser.evaluate("addEventListener('click', event => event.preventDefault())")
    address = browser.evaluate("(link => (link.click(), link.href))(basket.querySelector('a'))")
    saved = unquote(address.partition(",")[2])
    assert "'=1+1.jpg" in [row[0] for row in csv.reader(io.StringIO(saved))]
    update(out, exclude=write(tmp_path / "exclude.csv", saved.encode()))
    assert [name for name, row in read_manifest(out).items() if not row["reason"]] == names[3:]
