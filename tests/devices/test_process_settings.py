"""A call applies the settings of its run, and leaves the process as the caller had it."""

import contextlib
import multiprocessing
import os
import re
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
import torch
from omegaconf.basecontainer import BaseContainer

import layered_flux
import lsgm_utils
import mdn_jax
import rl_tools
import tokenizer_train
from mdn_jax.runtime import compiling
from tests.common.toys import Config, Regression
from tests.process_settings import backends, precisions, snapshot, tf32_in_use
from tokenizer_train.__main__ import main
from trainkeel import CommandLine, RunConfig, UserError, fit
from trainkeel.config.schema import to_dict
from trainkeel.scopes import restores_settings
from trainkeel.torch import Runtime, exact_float32, runtime

TINY = {"run.steps": 1, "run.deterministic": True}
OUR_VARIABLES = ("CUBLAS", "NCCL", "SDL", "XLA")
CALLERS = [
    "pass",
    "backends.fp32_precision = 'tf32'",
    "backends.fp32_precision = 'ieee'",
    "backends.cudnn.fp32_precision = 'tf32'",
    "backends.cuda.matmul.fp32_precision = 'tf32'; backends.cudnn.conv.fp32_precision = 'ieee'"
    "; backends.cudnn.rnn.fp32_precision = 'tf32'",
    "backends.cuda.matmul.allow_tf32 = True; backends.cudnn.allow_tf32 = True",
    "backends.cuda.matmul.allow_tf32 = False; backends.cudnn.allow_tf32 = False",
    "torch.set_float32_matmul_precision('medium')",
]


def gpu_runtime(**keys):
    with mock.patch.object(runtime, "_device", torch.device):
        return Runtime(RunConfig(**{"device": "cuda"} | keys))


def check_tf32(caller):
    exec(caller)
    if readable := precisions()[1][2] != "raises":
        backends.cudnn.allow_tf32 = backends.cudnn.allow_tf32  # torch cannot undo that the flag has been set.
    before = precisions()
    for precision, allowed in {"fp32": False, "tf32": True, "bf16": True}.items():
        on_gpu = gpu_runtime(precision=precision)
        assert precisions() == before
        with on_gpu.activated():
            assert tf32_in_use() == [allowed] * 3
            assert backends.cuda.matmul.allow_tf32 == allowed  # The compiler reads this, so it must not raise.
            with exact_float32(on_gpu.device):
                assert not any(tf32_in_use())
                assert not (readable and backends.cudnn.allow_tf32)
            assert not readable or backends.cudnn.allow_tf32 == allowed  # `cudnn.flags` reads this.
            assert tf32_in_use() == [allowed] * 3
        assert precisions() == before


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("caller", CALLERS)
def test_tf32_follows_the_precision_whatever_the_caller_has_set(caller):
    # torch cannot return to its initial state, so each caller gets a process.
    child = multiprocessing.get_context("fork").Process(target=check_tf32, args=(caller,))
    child.start()
    child.join()
    assert child.exitcode == 0


def test_fit_applies_its_runtime_and_undoes_that_after_an_error(monkeypatch):
    current = []

    @contextlib.contextmanager
    def device(chosen):
        current.append(chosen.index)
        yield
        current.pop()

    class Looking(Regression):
        def step(self, step):
            assert (current[-1], tf32_in_use(), backends.cudnn.benchmark) == (1, [True] * 3, False)
            assert (torch.get_deterministic_debug_mode(), os.environ["CUBLAS_WORKSPACE_CONFIG"]) == (2, ":4096:8")
            raise UserError("seen")

    monkeypatch.setattr(torch.cuda, "device", device)
    monkeypatch.setattr(backends.cudnn, "benchmark", True)
    monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG", raising=False)
    torch.use_deterministic_algorithms(False)  # Its first call imports a part of the compiler.
    before, trainer = snapshot(), Looking(Config())
    trainer.ranks = gpu_runtime(device="cuda:1", precision="tf32", deterministic=True)
    with pytest.raises(UserError, match="seen"):
        fit(trainer, trainer.config)
    assert snapshot() == before


@pytest.mark.parametrize("started", [True, False])
def test_the_generators_of_gpus_are_restored_without_starting_cuda_for_that(monkeypatch, started):
    states = ["first", "second"]
    gpus = mock.Mock(device_count=lambda: 2, get_rng_state=states.__getitem__)
    gpus.set_rng_state = lambda state, index: states.__setitem__(index, state)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: started)
    monkeypatch.setattr(backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(torch, "get_device_module", lambda: gpus)
    restores_settings(states.reverse)()
    assert (states == ["first", "second"]) == started

    @restores_settings
    def command():
        runtime.command_runtime(RunConfig(device="cuda", precision="tf32"))
        states.reverse()

    before = list(states)
    with mock.patch.object(runtime, "_device", torch.device):
        command()
    assert states == before


def update_an_agent():
    agent = rl_tools.load_model("agent")
    batch = {key: torch.zeros(2, 5, dtype=torch.bool) for key in ("is_first", "is_last", "is_terminal")}
    batch |= {"observation": torch.ones(2, 5, 4), "action": torch.zeros(2, 5, 2), "reward": torch.ones(2, 5)}
    learner = rl_tools.Learner(agent, Runtime(RunConfig(deterministic=True)))
    with torch.random.fork_rng(devices=[]):  # An update draws from the global generator, as its docstring says.
        learner.update(batch)


def test_public_calls_leave_the_process_as_it_was(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(BaseContainer._resolvers, "eval", print)
    calls = [
        lambda: tokenizer_train.train("tokenizer", preset="tiny", overrides=TINY),
        lambda: tokenizer_train.train_prior("tokenizer", "prior", preset="tiny", overrides=TINY),
        lambda: tokenizer_train.sample("prior", out="samples.npz", n=8),
        lambda: tokenizer_train.train_config(config=[{"beta1": "${eval:'9/10'}", "beta2": 0.95}]),
        lambda: main(["reconstruct", "tokenizer", "--count", "2", "--out", "pairs.npz"]),
        lambda: lsgm_utils.train("vae", preset="tiny", overrides=TINY),
        lambda: rl_tools.train("agent", preset="tiny", overrides=TINY | {"env.id": "CartPole-v1"}),
        lambda: rl_tools.evaluate("agent"),
        update_an_agent,
        lambda: layered_flux.synth("designs", n=1, preset="tiny"),
        lambda: mdn_jax.simulate(
            "rows", overrides=["data.task=tests.mdn_jax.simulators:gpu_memory_policy", "data.simulations=5"]
        ),
    ]
    modes = set()
    with torch.nn.modules.module.register_module_forward_hook(
        lambda *_: modes.add(torch.get_deterministic_debug_mode())
    ):
        for number, call in enumerate(calls):
            before, imported = snapshot(), len(sys.modules)
            call()
            after = snapshot()
            if len(sys.modules) > imported:  # Libraries add filters and variables as they are imported.
                after["warnings"] = [rule for rule in after["warnings"] if rule in before["warnings"]]
                after["jax"] = {key: after["jax"][key] for key in before["jax"]}
                for name in after["environment"].keys() - before["environment"].keys():
                    if not name.startswith(OUR_VARIABLES):
                        del after["environment"][name]
            assert [name for name in before if before[name] != after[name]] == [], number
            assert modes <= {2}, number
    assert modes


def test_fid_computes_without_tf32_and_leaves_the_callers(monkeypatch):
    class Features(torch.nn.Module):
        def forward(self, images):
            return images.mean((2, 3))

    def on_gpu(self):
        return activated(gpu_runtime(precision=self.config.precision))

    activated, seen = Runtime.activated, []
    monkeypatch.setattr(Runtime, "activated", on_gpu)
    network = Features()
    network.register_forward_hook(lambda *_: seen.extend(tf32_in_use()))
    a, b = np.random.default_rng(0).integers(256, size=(2, 8, 4, 4, 3), dtype=np.uint8)
    backends.cudnn.allow_tf32 = True  # torch cannot undo that the flag has been set.
    before = precisions()
    tokenizer_train.fid(a, b, features=network)
    assert seen and not any(seen) and precisions() == before


@pytest.mark.parametrize("package", [tokenizer_train, lsgm_utils, layered_flux, rl_tools, mdn_jax])
def test_every_command_restores_its_settings(package):
    stub = Path(package.__file__).with_suffix(".pyi").read_text()
    commands = set(re.findall(r"from \.commands\.\w+ import (\w+)", stub)) - {"frechet_distance"}
    wrapper = restores_settings(print).__code__
    assert commands and [name for name in commands if getattr(package, name).__code__ is not wrapper] == []


def test_a_run_from_before_the_key_continues_with_it(tmp_path):
    def config(**keys):
        return Config(RunConfig(**keys))

    def without_the_key(config):
        values = to_dict(config)
        del values["run"]["deterministic"]
        return values

    with mock.patch("trainkeel.training.run.to_dict", without_the_key):
        fit(Regression(config()), config(steps=1), tmp_path)
    for steps, deterministic in [(2, True), (3, False)]:
        assert fit(Regression(config()), config(steps=steps, deterministic=deterministic), tmp_path)["step"] == steps


def test_xla_gets_its_options_only_inside_the_call():
    options, jit = [], jax.jit

    def watched(function, compiler_options=None, **others):
        options.append(compiler_options or {})
        return jit(function, compiler_options=compiler_options, **others)

    inner = compiling.compiled(jax.numpy.sin)
    outer = compiling.compiled(lambda x: inner(x) + 1)
    with mock.patch("jax.jit", watched):
        with compiling.deterministic_kernels(True):
            exact = outer(1.0)
        assert outer(1.0) == exact
    assert [found.get("xla_gpu_deterministic_ops", False) for found in options] == [True, False, False]


def test_an_operation_without_a_deterministic_kernel_gets_one_line(capsys):
    def handler(args):
        with Runtime(RunConfig(device="cpu", deterministic=True)).activated():
            torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))

    cli = CommandLine("toy", "A toy.")
    cli.add("run", handler, "run it")
    assert cli.main(["run"]) == 1
    assert (
        capsys.readouterr().err
        == "toy: error: torch has no deterministic kernel for put_; set run.deterministic=false\n"
    )
