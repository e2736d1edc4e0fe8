import os
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

import mdn_jax
from tests.recorded_cases import load_cases

KEY = jax.random.key(0)


class Mdn(nn.Module):
    hidden_dims: list
    K: int

    @nn.compact
    def __call__(self, x):
        return nn.Dense(self.K)(nn.Dense(self.hidden_dims[0])(x))


class Generator(nn.Module):
    emb_dim: int
    hidden_dims: list
    out_dim: int

    @nn.compact
    def __call__(self, z, x):
        return nn.Dense(self.out_dim)(nn.Dense(self.emb_dim)(z) + nn.Dense(self.emb_dim)(x))


def filled(model, *widths, value=1.5):
    shapes = jax.eval_shape(model.init, KEY, *(np.zeros((1, width), "f4") for width in widths))
    return jax.tree.map(lambda leaf: value + np.arange(leaf.size, dtype="f8").reshape(leaf.shape), shapes)


def assert_same(got, want):
    jax.tree.map(np.testing.assert_array_equal, got, want)
    assert all(isinstance(leaf, jax.Array) and leaf.dtype == jnp.float32 for leaf in jax.tree.leaves(got))


@pytest.mark.parametrize("case", load_cases("mdn_jax"), ids=str)
def test_recorded(case):
    case.check()


def test_standardize_cols_under_jit():
    x = np.array([[1e20, 0.1], [3e20, 0.1], [7e20, 0.1]], "f4")
    for got, want in zip(jax.jit(mdn_jax.standardize_cols)(x), mdn_jax.standardize_cols(x), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-5)
    assert mdn_jax.standardize(x[0], x[0]).init(KEY, x) == {}


def test_savers_overwrite_through_relative_paths_and_loaders_take_any_wrapping(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    variables, generator = filled(Mdn([4], 2), 3), filled(Generator(5, [], 2), 2, 3)
    mdn_jax.save_MDN("run", 1, filled(Mdn([4], 2), 3, value=0))
    mdn_jax.save_MDN("run", 1, variables["params"])
    mdn_jax.save_multiMDN(Path("run"), variables)
    mdn_jax.save_gen("run", generator)
    for place in ("run/ckpt_1", Path("run/ckpt_multi_mdn/multi_mdn_0")):
        assert_same(mdn_jax.load_MDN(place, Mdn, KEY, [4], 2, 3)[1], variables)
    assert_same(mdn_jax.load_gen("run/gen/ckpt_gen/gen_0", Generator, KEY, 5, [], 2, 3, 2)[1], generator)
    assert sorted(os.listdir("run")) == ["ckpt_1", "ckpt_multi_mdn", "gen"]
    assert list(ocp.PyTreeCheckpointer().restore(tmp_path / "run/ckpt_multi_mdn/multi_mdn_0")["params"]) == ["params"]


def test_a_failed_save_keeps_the_old_checkpoint_and_a_wrong_size_is_one_error(tmp_path):
    variables = filled(Mdn([4], 2), 3)
    mdn_jax.save_MDN(tmp_path, 0, variables)
    with pytest.raises((ValueError, TypeError)):
        mdn_jax.save_MDN(tmp_path, 0, {"params": object()})
    assert_same(mdn_jax.load_MDN(tmp_path / "ckpt_0", Mdn, KEY, [4], 2, 3)[1], variables)
    with pytest.raises(ValueError, match=r"Dense_1/kernel is \(3, 4\) in .*, but \(7, 4\)"):
        mdn_jax.load_MDN(tmp_path / "ckpt_0", Mdn, KEY, [4], 2, 7)
    with pytest.raises(FileNotFoundError):
        mdn_jax.load_MDN(tmp_path / "ckpt_9", Mdn, KEY, [4], 2, 3)


def test_a_saver_replaces_only_what_orbax_wrote(tmp_path):
    variables = filled(Mdn([4], 2), 3)
    mdn_jax.save_MDN(tmp_path, 0, filled(Mdn([4], 2), 3, value=0))
    (tmp_path / "ckpt_1").mkdir()
    for dim in (0, 1):
        (tmp_path / f"ckpt_{dim}/notes.txt").write_text("mine")
    (tmp_path / "ckpt_2").symlink_to("ckpt_0")
    mdn_jax.save_MDN(tmp_path, 2, variables)
    with pytest.raises(ValueError, match="ckpt_1 is not an Orbax checkpoint"):
        mdn_jax.save_MDN(tmp_path, 1, variables)
    assert_same(mdn_jax.load_MDN(tmp_path / "ckpt_0", Mdn, KEY, [4], 2, 3)[1], variables)
    assert [(tmp_path / f"ckpt_{dim}/notes.txt").read_text() for dim in (0, 1)] == ["mine"] * 2
    assert sorted(os.listdir(tmp_path)) == ["ckpt_0", "ckpt_1", "ckpt_2"] and (tmp_path / "ckpt_2").is_symlink()


def test_a_full_disk_is_noticed_before_orbax_starts_to_write(tmp_path):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    save = mdn_jax.save_MDN  # It is imported before the limit holds.
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**19, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            save(tmp_path, 0, {"kernel": np.ones(3)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not os.listdir(tmp_path)
