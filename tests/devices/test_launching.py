"""What launchers, schedulers and worker processes make of our commands."""

import importlib
import os
import re
import subprocess
from pathlib import Path
from unittest import mock

import pytest
from torch.distributed.run import get_args_parser

import tokenizer_train
from mdn_jax.data.workers import run_chunks
from tests.mdn_jax.simulators import gpu_memory_policy
from trainkeel import CommandLine
from trainkeel.errors import RunError
from trainkeel.torch.distributed import launch

DOCS = Path(__file__).parents[2] / "docs"
PROGRAMS = ["trainkeel", "tokenizer_train", "lsgm_utils", "layered_flux", "rl_tools", "mdn_jax"]
RELEASED_TWINS = {"--n": "--count", "--start": "--first"}


def verbs_of(program):
    with mock.patch.object(CommandLine, "main", autospec=True) as main:
        importlib.import_module(f"{program}.__main__").main([])
    return main.call_args.args[0]._commands.choices


@pytest.mark.parametrize("program", PROGRAMS)
def test_torchrun_passes_on_every_flag_or_its_twin(program):
    torchrun = get_args_parser()
    for verb, parser in verbs_of(program).items():
        actions = parser._option_string_actions
        for flag, action in actions.items():
            usable = RELEASED_TWINS.get(flag, flag)
            assert actions[usable] is action
            words = [verb, usable, "1", "--debug"]
            assert torchrun.parse_args(["-m", program, *words]).training_script_args == words


def test_the_slurm_script_hands_on_its_cores_and_fits_the_gpus(tmp_path):
    script = re.search(r"```bash\n(.*?)```", (DOCS / "cluster.md").read_text(), re.DOTALL)[1]
    stand_ins = 'scontrol() { echo node; }; srun() { printf "%s\\n" "$@"; }; grep() { false; }\n'
    job = {"SLURM_NNODES": "2", "SLURM_JOB_ID": "7", "SLURM_CPUS_PER_TASK": "64", "PATH": os.environ["PATH"]}
    words = subprocess.check_output(["bash", "-c", stand_ins + script], env=job, cwd=tmp_path, text=True).split()
    start = words.index("torchrun")
    assert "--cpus-per-task=64" in words[:start]
    launched = get_args_parser().parse_args(words[start + 1 :])
    verb, *arguments = launched.training_script_args
    args = verbs_of(launched.training_script)[verb].parse_intermixed_args(arguments)
    config = tokenizer_train.prior_config(args.preset, overrides=args.overrides)
    examples = config.batch_size / config.accumulation / int(launched.nnodes) / int(launched.nproc_per_node)
    row = re.findall(rf"\| {args.preset} \|(.*)", (DOCS / "memory.md").read_text())[-1]
    state, copies, per_example = map(float, row.split("|")[3:6])
    assert config.run.strategy == "fsdp" and state + copies + examples * per_example < 30


@pytest.fixture
def old_rtx_4000(monkeypatch):
    monkeypatch.setattr("accelerate.utils.environment.get_gpu_info", lambda: (["NVIDIA GeForce RTX 4090"] * 2, 2))
    monkeypatch.setattr("accelerate.utils.environment.get_driver_version", lambda: "535.104.05")
    with mock.patch.dict(os.environ):
        for name in ("NCCL_P2P_DISABLE", "NCCL_IB_DISABLE", "TORCHELASTIC_USE_AGENT_STORE"):
            os.environ.pop(name, None)
        yield


def test_old_rtx_4000_drivers_get_nccls_switches_and_a_failure_to_join_is_one_line(old_rtx_4000, monkeypatch):
    def refuse(cpu):
        raise ValueError(f"with {os.environ['NCCL_P2P_DISABLE']} and {os.environ['NCCL_IB_DISABLE']}\nframe #0")

    monkeypatch.setattr("accelerate.PartialState", refuse)
    with pytest.raises(RunError, match=r"cannot join the other ranks: with 1 and 1$"):
        launch.join(cpu=False)


def test_a_simulators_worker_takes_gpu_memory_only_as_needed(monkeypatch):
    monkeypatch.delenv("XLA_PYTHON_CLIENT_PREALLOCATE", raising=False)
    [(_, [outcome])] = run_chunks(gpu_memory_policy, 0, 1, [range(1)], workers=1)
    assert outcome.x == 1 and "XLA_PYTHON_CLIENT_PREALLOCATE" not in os.environ
