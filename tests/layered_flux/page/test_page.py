"""The page of a result, in a real browser."""

import io
import json
import os
import shutil

import numpy as np
import pytest
from PIL import Image
from selenium import webdriver
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.ui import Select, WebDriverWait

import layered_flux as lf
from tests.layered_flux import stand_in

PANEL, TITLE, DISC = (list(box) for box in stand_in.poster().boxes)
PAPER, NAVY, RED = (250, 240, 220), (20, 40, 120), (220, 40, 30)
NAME = '</script><img src=x onerror="document.title=1">'
QUIET = "disable-gpu disable-quic no-first-run disable-background-networking disable-component-update disable-sync"


@pytest.fixture(scope="module")
def browser():
    program, driver = shutil.which("chromium") or shutil.which("google-chrome"), shutil.which("chromedriver")
    if not (program and driver):
        pytest.skip("needs Chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    as_root = ["no-sandbox"] if os.geteuid() == 0 else []  # Chromium does not start as root with its sandbox.
    for flag in ["headless", "window-size=1200,800", "force-color-profile=srgb", *QUIET.split(), *as_root]:
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chrome:
        yield chrome


class Page:
    """The page at 100%, with places in the picture's pixels."""

    def __init__(self, browser, path):
        self.browser, self.folder = browser, path.parent
        browser.execute_cdp_cmd("Browser.setDownloadBehavior", {"behavior": "allow", "downloadPath": str(path.parent)})
        browser.get(path.as_uri())
        self.choose("#zoom", "100%")

    def find(self, selector):
        return self.browser.find_element("css selector", selector)

    def choose(self, selector, text):
        Select(self.find(selector)).select_by_visible_text(text)

    def screen(self, x, y):
        stage = self.find("#stage").rect
        return round(stage["x"] + x), round(stage["y"] + y)

    def drag(self, start, end):
        actions = ActionChains(self.browser, duration=0)
        mouse = actions.w3c_actions.pointer_action
        mouse.move_to_location(*self.screen(*start)).pointer_down().move_to_location(*self.screen(*end)).pointer_up()
        actions.perform()

    def press(self, key):
        ActionChains(self.browser).send_keys(key).perform()

    def picture(self):
        shot, (x, y) = Image.open(io.BytesIO(self.browser.get_screenshot_as_png())), self.screen(0, 0)
        return shot.convert("RGB").crop((x, y, x + stand_in.SIZE[0], y + stand_in.SIZE[1]))

    def save(self):
        self.find("#save").click()
        return WebDriverWait(self.browser, 60, 0.05).until(lambda _: next(self.folder.glob("boxes.json"), None))


@pytest.fixture
def page(browser, tmp_path, monkeypatch):
    Image.fromarray(stand_in.install(monkeypatch).truth.image).save(tmp_path / "<b>poster.png")
    boxes = [PANEL, {"box": TITLE, "name": NAME}, {"box": DISC, "kind": "art"}, [5, 200, 30, 230]]
    lf.decompose(tmp_path / "<b>poster.png", out=tmp_path / "out", boxes=boxes, formats="ora")
    (tmp_path / "alone").mkdir()
    shutil.copy(tmp_path / "out/_b_poster/index.html", tmp_path / "alone")
    yield Page(browser, tmp_path / "alone/index.html")
    assert browser.get_log("browser") == []


def test_layers_are_shown_at_full_size_and_can_be_hidden_and_dragged(page):
    assert np.abs(np.asarray(page.picture(), int) - stand_in.poster().image).max() <= 2
    page.drag((240, 180), (100, 170))
    assert [page.picture().getpixel(at) for at in ((240, 180), (100, 170), (25, 25))] == [PAPER, RED, NAVY]
    page.find("li:last-child .shown").click()
    assert page.picture().getpixel((25, 25)) == PAPER
    page.find("#reset").click()
    assert [page.picture().getpixel(at) for at in ((240, 180), (100, 170), (25, 25))] == [RED, PAPER, NAVY]
    page.choose("#view", "Their difference")
    assert np.mean(page.picture()) < 3


def test_names_stay_text_and_doubts_are_shown(page):
    assert page.find("li:nth-child(3) .name").get_property("value") == NAME
    page.find("#mode-boxes").click()
    assert page.find(".box:nth-child(2) span").get_property("textContent") == NAME
    assert page.browser.title == "_b_poster: layers"
    assert (page.find("li .doubt").text, page.find("#doubts").text) == (
        "Check: it is empty",
        "1 of 4 layers may be wrong.",
    )


def test_unchanged_boxes_are_saved_as_they_were_given(page, tmp_path):
    page.drag((240, 180), (100, 170))  # Moving a layer changes no box.
    found = lf.decompose(tmp_path / "<b>poster.png", out=tmp_path / "out", boxes=page.save(), formats="ora")
    assert found["skipped"] == 1


def test_boxes_are_corrected_with_the_mouse_and_decompose_takes_them(page, tmp_path):
    page.find("#mode-boxes").click()
    page.drag((10, 210), (10, 210))
    page.press(Keys.DELETE)
    page.drag((240, 180), (240, 180))
    page.drag((240, 180), (230, 185))
    page.drag((270, 225), (400, 200))  # Its lower right handle, to a place beyond the picture.
    page.press(Keys.ARROW_LEFT)
    page.drag((90, 190), (40, 130))
    page.find("li .name").send_keys("Größe")
    page.choose("li .kind", "photo")
    page.find("li .lower").click()
    page.find("li:last-child .delete").click()
    page.find("#undo").click()
    assert "not saved" in page.find("#status").text
    assert json.loads(page.save().read_text("utf-8")) == [
        {"box": PANEL, "name": ""},
        {"box": TITLE, "name": NAME},
        {"box": pytest.approx([40, 130, 90, 190], abs=1), "name": "Größe", "kind": "photo"},
        {"box": pytest.approx([189, 145, 319, 200], abs=1), "name": "", "kind": "art"},
    ]
    shutil.copy(page.folder / "boxes.json", tmp_path / "out/_b_poster")
    lf.decompose(tmp_path / "<b>poster.png", out=tmp_path / "out")
    names = json.loads((tmp_path / "out/_b_poster/inference_meta.json").read_text())["names"]
    assert names == ["Shape 1", NAME, "Größe", "Art 1"]


def test_a_row_is_dragged_to_another_place_in_the_stack(page):
    source, target = page.find("li:nth-child(3) .thumbnail"), page.find("li:last-child .thumbnail")
    ActionChains(page.browser).click_and_hold(source).move_by_offset(0, 9).move_to_element(target).release().perform()
    assert [entry["box"] for entry in json.loads(page.save().read_text("utf-8"))][:2] == [TITLE, PANEL]
    assert len(page.picture().crop((25, 25, 295, 105)).getcolors(2**16)) <= 3  # The panel now hides the title.
