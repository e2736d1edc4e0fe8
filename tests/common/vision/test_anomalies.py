import numpy as np
import pytest

from trainkeel.vision.commands.anomalies import anomaly_scores, p_values


def test_p_values_count_ties_against_the_image():
    assert p_values(np.array([0.0, 2.0, 2.5, 9.0]), np.array([3.0, 1.0, 2.0, 2.0])).tolist() == [1, 0.8, 0.4, 0.2]


def test_ordinary_images_raise_one_alarm_in_twenty_and_a_blank_one_is_found():
    rng = np.random.default_rng(0)
    usual, fresh = (
        {"variance": rng.lognormal(-2, 0.5, n), "mse": rng.lognormal(-5, 0.5, n), "nll": rng.normal(100, 9, n)}
        for n in (5000, 20000)
    )
    fresh["variance"][0], fresh["mse"][0], fresh["nll"][0] = 0, 0, 10
    p = p_values(*(anomaly_scores(part, usual, ["mse", "nll"]) for part in (fresh, usual)))
    assert np.mean(p < 0.05) == pytest.approx(0.05, abs=0.008)
    assert p[0] == 1 / 5001
