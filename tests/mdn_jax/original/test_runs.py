import shutil

import jax
import numpy as np
import pytest

import mdn_jax
from mdn_jax.__main__ import main
from mdn_jax.runtime.compiling import compiled
from tests.recorded_cases import DATA

RUNS = DATA / "mdn_jax" / "runs"
# Each layout compiles for many seconds, so only the first is a quick test.
OTHERS = ["implicit", "shared", "shared_constant", "mixed", "count", "far_mixed", "far_count"]
NAMES = ["separate", *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS)]


@pytest.mark.parametrize("name", NAMES)
def test_recorded_run(name):
    want = dict(np.load(RUNS / name / "expected.npz"))
    posterior = mdn_jax.load_original(RUNS / name, x_mean=want.get("x_mean"), x_std=want.get("x_std"))
    outside = want.get("outside", want["theta"][0, :0])
    theta = np.concatenate([want["theta"], np.broadcast_to(outside, (4, *outside.shape))], 1)

    @compiled
    def everything(posterior, theta, u, x):
        found = {
            key: getattr(posterior, key)(theta, x[:, None])
            for key in ("cdf", "marginal_log_prob", "log_prob")
            if key in want
        }
        found["quantile"] = posterior.quantile(u, x[:, None])
        return found, posterior.sample(jax.random.key(0), x, 12_000)

    got, draws = jax.device_get(everything(posterior, theta, want["u"], want["x"]))
    for key, values in got.items():
        rtol, atol = {"cdf": (0, 2e-3), "quantile": (1e-2, 1e-3)}.get(key, (2e-3, 1e-2))
        np.testing.assert_allclose(values[:, : want[key].shape[1]], want[key], rtol, atol, err_msg=key)
    assert "outside" not in want or (got["log_prob"][:, 16:] == -np.inf).all()
    assert np.isfinite(draws).all()
    shares = (draws[:, None] <= want["probe"][:, :, None]).all(-1).mean(-1)
    np.testing.assert_allclose(shares, want["probe_share"], atol=0.018)


def test_an_implicit_copula_has_no_density():
    with pytest.raises(NotImplementedError, match="implicit"):
        mdn_jax.load_original(RUNS / "implicit").log_prob(
            *(np.load(RUNS / "implicit/expected.npz")[k][0] for k in ("theta", "x"))
        )


def test_a_checkpoint_written_on_a_gpu_imports_to_an_export_that_stands_alone(tmp_path):
    run = shutil.copytree(RUNS / "shared_constant", tmp_path / "run")
    assert "cuda:0" in (run / "gen/ckpt_gen/gen_0/_sharding").read_text()
    want = dict(np.load(run / "expected.npz"))
    names = [f"p{j}" for j in range(want["theta"].shape[-1])]
    assert main(["import", str(run), "--out", str(tmp_path / "model"), "--names", ",".join(names)]) == 0
    shutil.rmtree(run)
    posterior = mdn_jax.load_model(tmp_path / "model")
    assert list(posterior.names) == names
    np.testing.assert_allclose(posterior.cdf(want["theta"][1], want["x"][1]), want["cdf"][1], atol=2e-3)


def test_incomplete_runs_are_named(tmp_path, caplog):
    mdn_jax.load_original(RUNS / "far_count")
    assert "treated as independent" in caplog.text and "x_mean" in caplog.text
    with pytest.raises(ValueError, match="not a run of the original"):
        mdn_jax.load_original(tmp_path)
    run = shutil.copytree(RUNS / "separate", tmp_path / "run")
    shutil.rmtree(run / "post_mdn/ckpt_0")
    with pytest.raises(FileNotFoundError, match="ckpt_0"):
        mdn_jax.load_original(run)
