"""The splitter's parts that use no network, against pictures whose right answer is known."""

import io

import cv2
import numpy as np
import pytest
import skimage.data
from PIL import Image

from layered_flux.posters.compression import is_compressed
from layered_flux.posters.filling.complete import complete
from layered_flux.posters.filling.patterns import continue_rays, continue_repeats
from layered_flux.posters.primitives import fit_primitive
from layered_flux.posters.pyramid import push_pull
from layered_flux.posters.shadows import fit_shadow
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
