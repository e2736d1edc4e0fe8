"""The splitter's parts that use no network, against pictures whose right answer is known."""

import io

import cv2
import numpy as np
import pytest
import skimage.data
from PIL import Image, ImageDraw, ImageFont

from layered_flux.posters.backing_discs import find_backing, without_backing
from layered_flux.posters.bands import continue_band
from layered_flux.posters.filling.complete import complete
from layered_flux.posters.filling.patterns import continue_rays, continue_repeats
from layered_flux.posters.paragraphs import lines_of, paragraphs
from layered_flux.posters.peeling import is_compressed
from layered_flux.posters.primitives import fit_primitive
from layered_flux.posters.pyramid import push_pull
from layered_flux.posters.shadows import fit_shadow
from layered_flux.posters.tidying import fill_outlined_letters
from layered_flux.posters.unmixing import Pixels

Y, X = np.mgrid[:240, :300]
HOLE = (abs(X - 140) < 60) & (abs(Y - 110) < 45)
FIRST, SECOND = np.array([30, 60, 140]), np.array([240, 200, 90])
SHARES = {
    "flat": 0 * X,
    "linear": (2 * X + Y) / 840,
    "three stops": abs(Y - 100) / 140,
    "radial": np.hypot(X - 150, Y - 120) / 200,
    "stripes": (X + Y) // 12 % 2,
    "dots": np.hypot(X % 25 - 12, Y % 25 - 12) < 6,
    "rays": (np.sin(9 * np.arctan2(Y - 110.3, X - 140.3)) * np.hypot(X - 140, Y - 110) / 9 + 0.5).clip(0, 1),
}


def mixed(share):
    return np.rint(FIRST + np.asarray(share)[..., None] * (SECOND - FIRST)).astype(np.uint8)


@pytest.mark.parametrize("name", SHARES)
def test_a_fill_goes_on_through_a_hole(name):
    truth = mixed(SHARES[name])
    picture = np.where(HOLE[..., None], 255, truth).astype(np.uint8)
    filled = complete(picture, ~HOLE, HOLE, HOLE, False).colours
    assert np.abs(filled.astype(int) - truth)[HOLE].mean() < (8 if name == "rays" else 2)


@pytest.mark.parametrize("name", ["coffee", "astronaut", "rocket"])
def test_a_photograph_is_neither_cloned_nor_changed_where_it_shows(name):
    picture = np.ascontiguousarray(getattr(skimage.data, name)()[100:340, 100:400])
    assert continue_repeats(picture, ~HOLE, HOLE) is None and continue_rays(picture, ~HOLE) is None
    assert (complete(picture, ~HOLE, HOLE, HOLE, False).colours == picture)[~HOLE].all()


def test_an_element_without_a_box_stays_in_the_background():
    picture = mixed(SHARES["flat"])
    picture[5:20, 5:30] = 255
    assert (complete(picture, ~HOLE, HOLE, HOLE, False).colours == picture).all()


def test_an_edge_between_flat_colours_stays_sharp_through_a_hole():
    truth, hole = mixed(Y > 110), (abs(X - 140) < 12) & (abs(Y - 110) < 30)
    filled = complete(np.where(hole[..., None], 0, truth).astype(np.uint8), ~hole, hole, hole, False, False).colours
    assert np.mean((filled == truth).all(-1)[hole]) > 0.9


def test_push_pull_keeps_what_is_known_and_stays_within_its_range():
    values = mixed(SHARES["linear"]).astype(np.float32)
    filled = push_pull(values * ~HOLE[..., None], ~HOLE)
    assert np.allclose(filled[~HOLE], values[~HOLE]) and np.abs(filled - values).max() < 20


def test_a_disc_is_completed_under_what_hides_it_and_a_star_is_left_alone():
    disc = np.rint(255 * (90.5 - np.hypot(X - 150, Y - 120)).clip(0, 1)).astype(np.uint8)
    hidden = (X > 180) & (Y > 140)
    guess = np.where(hidden, 255 * (X + Y < 370), disc).astype(np.uint8)
    assert np.abs(fit_primitive(guess, ~hidden, (60, 30, 241, 211)).astype(int) - disc).mean() < 0.5
    star = np.hypot(X - 150, Y - 120) < 80 + 8 * np.sin(12 * np.arctan2(Y - 120, X - 150))
    assert fit_primitive(star * np.uint8(255), ~hidden, (62, 32, 239, 209)) is None


def test_a_drop_shadow_is_recovered_from_its_visible_part():
    shadow = 0.45 * cv2.GaussianBlur(np.roll(HOLE, (8, -3), (0, 1)).astype(np.float32), (0, 0), 5)
    found, explained = fit_shadow(HOLE * np.uint8(255), shadow * ~HOLE, (~HOLE).astype(np.float32))
    assert explained > 0.98 and np.abs(found / 255 - shadow).max() < 0.05


def test_ink_and_alpha_are_exact_on_a_known_background_although_the_guess_is_rough():
    rng = np.random.default_rng(0)
    alpha = rng.uniform(-0.5, 1.5, 2000).clip(0, 1)
    guess = (alpha + rng.normal(0, 0.06, 2000)).clip(0, 1)
    back = np.tile(FIRST, (2000, 1))
    pixels = Pixels(*(np.float32(x) for x in (mixed(alpha), back, guess, 0 * alpha)), False)
    assert pixels.ink() == pytest.approx(SECOND, abs=1) and np.abs(pixels.alpha(pixels.ink()) - alpha).max() < 0.015


def test_jpeg_is_noticed():
    picture = mixed(SHARES["dots"])
    Image.fromarray(picture).save(file := io.BytesIO(), "JPEG", quality=90)
    assert not is_compressed(picture) and is_compressed(np.asarray(Image.open(file)))


def test_a_wave_goes_on_under_what_hides_it():
    crest = 150 + 20 * np.sin(X / 45)
    wave, hidden = np.rint(255 * (Y + 1 - crest).clip(0, 1)).astype(np.uint8), (abs(X - 160) < 50) & (Y < 200)
    guess = np.where(hidden, 255 * (Y > 170), wave).astype(np.uint8)
    continue_band(guess, ~hidden, (0, 130, 300, 240))
    assert np.abs(guess.sum(0, float) - wave.sum(0, float)).max() / 255 < 2


def test_a_disc_is_found_behind_clip_art_but_not_in_a_plain_ball():
    disc, art = np.hypot(X - 150, Y - 120) < 90, (abs(X - 150) < 120) & (abs(Y - 130) < 30)
    picture = np.where(disc[..., None], FIRST, 255).astype(np.uint8)
    everywhere = np.ones_like(disc)
    assert find_backing(disc * np.uint8(255), picture, everywhere, False) is None
    picture[art] = np.random.default_rng(0).integers(150, 250, (art.sum(), 3))
    backing = find_backing(coverage := (disc | art) * np.uint8(255), picture, everywhere, False)
    assert backing.box == pytest.approx((60, 30, 241, 211), abs=2)
    assert np.mean((without_backing(coverage, backing) > 127) != art) < 0.003


def test_lines_in_one_size_and_colour_are_one_paragraph():
    page = Image.new("L", (600, 300))
    for text, place, size in [
        ("Harbour", (20, 10), 60),
        ("Holidays", (20, 80), 60),
        ("Bring a friend", (20, 170), 20),
        ("and stay all day", (20, 196), 20),
        ("Other column", (380, 170), 20),
    ]:
        ImageDraw.Draw(page).text(place, text, 255, ImageFont.load_default(size))
    boxes = paragraphs(list(lines_of(np.asarray(page), mixed(np.asarray(page) / 255), (0, 0))))
    assert [(x0 // 100, y0 // 100, y1 // 100) for x0, y0, _, y1 in boxes] == [(0, 0, 1), (0, 1, 2), (3, 1, 1)]


def test_outlined_letters_get_their_fill_and_ordinary_ones_keep_their_counters():
    def letters(stroke):
        page = Image.new("L", (520, 140))
        ImageDraw.Draw(page).text((15, 10), "S H O E", 255, ImageFont.load_default(110), stroke_width=stroke)
        return np.array(page)

    plain = letters(2)
    outlined = letters(5) - plain
    for coverage, expected in ((plain.copy(), plain), (outlined, letters(5))):
        fill_outlined_letters(coverage)
        assert np.mean((coverage > 127) != (expected > 127)) < 0.002
