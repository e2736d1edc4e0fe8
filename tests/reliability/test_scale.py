"""Every torch trainer and verb on real gloo processes, beside the same work on one."""

import json
import shutil

import numpy as np
import pytest
import torch

import layered_flux
import tokenizer_train
from tests.processes import accelerate, outcome, python, run
from tests.reliability import jobs
from trainkeel import UserError, open_checkpoint, read_metrics

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    work = tmp_path_factory.mktemp("scale")
    jobs.do(work / "one", "sources", "first_updates", "verbs")
    run(python(jobs.__file__, work / "three", "first_updates", "verbs", "batch_statistics", "sharding", ranks=3))
    for name in jobs.SHARDED:
        shutil.copytree(work / "three" / f"{name}-moved", work / "two" / f"{name}-moved")
    shutil.copytree(work / "one" / "prior", work / "two" / "prior")
    run(accelerate(jobs.__file__, work / "two", "resharding", "mixed_precision", ranks=2))
    return work


def leaves(tree):
    if isinstance(tree, dict):
        return [leaf for key in tree for leaf in leaves(tree[key])]
    return [tree.flatten().double()] if isinstance(tree, torch.Tensor) else []


def assert_same_state(a, b, step):
    """The optimizers' moments show the gradient's size. Adam's first update is its sign, which rounding can flip."""
    a, b = open_checkpoint(a, step), open_checkpoint(b, step)
    parts = [name for name in a.about["parts"] if (a.path / f"{name}.json").exists() and leaves(a.read(name))]
    assert len(parts) >= 2
    for name in parts:
        trees = [checkpoint.read(name) for checkpoint in (a, b)]
        if optimizer := "param_groups" in trees[0]:
            trees = [{i: kept | {"step": None} for i, kept in tree["state"].items()} for tree in trees]
        x, y = (torch.cat(leaves(tree)) for tree in trees)
        assert (x - y).norm() <= (1e-4 if optimizer else 1e-3) * x.norm(), name


def logged(folder):
    return {key: value for key, value in read_metrics(folder)[-1].items() if not key.startswith("time/")}


@pytest.mark.parametrize("name", jobs.TRAINERS)
def test_three_ranks_make_the_first_update_and_the_scores_of_one(work, name):
    assert_same_state(work / "one" / name, work / "three" / name, 1)
    assert logged(work / "three" / name) == pytest.approx(logged(work / "one" / name), rel=1e-3, abs=1e-6)


@pytest.mark.parametrize("name", [*jobs.TRAINERS, "gan", "r2dreamer", "infonce", "dreamerpro", "lora-straight"])
def test_replicas_do_not_drift_apart(work, name):
    seen = json.loads((work / "three" / "seen.json").read_text())[name]
    assert seen["compared"] > 10 and seen["differing"] == []


def test_verbs_give_the_same_files_on_any_number_of_ranks(work):
    one, three = work / "one", work / "three"
    for name, key in [("samples.npz", "arr_0"), ("tokens.npz", "data"), ("lsgm.npz", "arr_0")]:
        np.testing.assert_array_equal(np.load(three / name)[key], np.load(one / name)[key])
    layers = [{x.relative_to(at): x.read_bytes() for x in at.glob("layers/*/*.png")} for at in (one, three)]
    assert len({path.parent for path in layers[0]}) == 4 and layers[0] == layers[1]
    assert float((three / "fid.json").read_text()) == pytest.approx(float((one / "fid.json").read_text()))


@pytest.mark.parametrize("name", jobs.SHARDED)
class TestFsdp:
    def test_each_rank_holds_a_share(self, work, name):
        seen = json.loads((work / "three" / "seen.json").read_text())
        assert seen[name]["held"] == [1, 1, 1]
        assert max(seen[f"{name}-straight"]["held"]) < 0.4

    def test_the_update_is_that_of_whole_models(self, work, name):
        assert_same_state(work / "one" / name, work / "three" / f"{name}-straight", 1)

    def test_a_resume_is_exact(self, work, name):
        assert outcome(work / "three" / f"{name}-continued") == outcome(work / "three" / f"{name}-straight")

    def test_three_ranks_continue_on_two_and_on_one(self, work, name):
        jobs.SHARDED[name](work / "three" / f"{name}-moved", jobs.FSDP | {"run.steps": 2})
        for ranks in ("two", "three"):
            assert_same_state(work / "three" / f"{name}-straight", work / ranks / f"{name}-moved", 2)

    def test_an_export_is_one_file_of_whole_weights(self, work, name, tmp_path):
        package, part = (tokenizer_train, "prior") if name == "prior" else (layered_flux, "network")
        package.export(work / "three" / f"{name}-straight", tmp_path, checkpoint=1)
        assert [path.name for path in tmp_path.glob(f"{part}.s*")] == [f"{part}.safetensors"]
        ours, whole = (package.load_model(path).state_dict() for path in (tmp_path, work / "one" / name))
        torch.testing.assert_close(ours, whole, atol=1e-3, rtol=0)


@pytest.mark.parametrize(("name", "loss"), [("prior", "loss/prior"), ("lora", "loss")])
def test_shards_train_in_bfloat16(work, name, loss):
    exact = np.mean([row[loss] for row in read_metrics(work / "three" / f"{name}-straight")])
    rough = logged(work / "two" / f"{name}-bf16")[loss]
    assert rough != exact and rough == pytest.approx(exact, rel=0.01)


def test_whole_weights_continue_in_shards(work):
    assert (work / "two" / "prior" / "checkpoints" / "step_00000002" / "prior.shards" / "__1_0.distcp").exists()
    assert_same_state(work / "three" / "prior-straight", work / "two" / "prior", 2)


@pytest.mark.parametrize(("name", "part", "taken"), [("prior", "prior", "prior_ema"), ("pixels", "network", "network")])
def test_a_sharded_run_starts_from_another(work, name, part, taken):
    origin = open_checkpoint(work / "three" / f"{name}-straight").read(taken)
    torch.testing.assert_close(open_checkpoint(work / "two" / f"{name}-tuned").read(part), origin, atol=1e-9, rtol=0)


def test_the_shards_description_cannot_run_code(work, tmp_path):
    checkpoint = open_checkpoint(work / "three" / "prior-straight")
    checkpoint.path = shutil.copytree(checkpoint.path, tmp_path / "copy")
    (checkpoint.path / "prior.shards" / ".metadata").write_bytes(f"cos\nmkdir\n(V{tmp_path / 'ran'}\ntR.".encode())
    with pytest.raises(UserError, match=r"would run os\.mkdir"):
        checkpoint.read("prior")
    assert not (tmp_path / "ran").exists()


def test_a_trainer_that_cannot_shard_says_so(tmp_path):
    with pytest.raises(UserError, match=r"run\.strategy=fsdp"):
        jobs.vae(tmp_path / "run", jobs.FSDP)
    assert not (tmp_path / "run").exists()
