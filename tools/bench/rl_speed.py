"""An update of rl-tools beside one of sheeprl's DreamerV3, at equal sizes."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import gymnasium as gym
import torch

import rl_tools
from tools.bench.harness import Row, added_megabytes, compare, device, fetch_peer, in_turns

VERSION, UPDATES = "0.8.4", 5
B, T, D, WIDTH, LATENTS = 16, 16, 128, 64, 8
# sheeprl caps OmegaConf below the version that we need, so it runs in a process of its own.
SHEEPRL = (
    f"sheeprl=={VERSION}",
    *("hydra-core==1.3.2", "omegaconf==2.3.0", "antlr4-python3-runtime==4.9.3", "python-dotenv"),
    *("lightning", "lightning-utilities", "torchmetrics", "opencv-python-headless"),
)
SETTINGS = f"""
exp=dreamer_v3 env=gym env.id=CartPole-v1 env.num_envs=1 env.sync_env=True env.capture_video=False
fabric.precision=32-true metric.log_level=0 buffer.memmap=False buffer.size=1000
algo.mlp_keys.encoder=[state] algo.cnn_keys.encoder=[] algo.cnn_keys.decoder=[] algo.learning_starts=100
algo.per_rank_batch_size={B} algo.per_rank_sequence_length={T} algo.dense_units={WIDTH} algo.mlp_layers=3
algo.world_model.reward_model.mlp_layers=1 algo.world_model.discount_model.mlp_layers=1
algo.world_model.recurrent_model.recurrent_state_size={D}
algo.world_model.transition_model.hidden_size={WIDTH} algo.world_model.representation_model.hidden_size={WIDTH}
algo.world_model.stochastic_size={LATENTS} algo.world_model.discrete_size={LATENTS}
"""
# sheeprl's own command collects a batch. Its update then runs on that batch whenever a line arrives on stdin.
SERVER = f"""
import os, sys, torch
from sheeprl.algos.dreamer_v3 import dreamer_v3
from sheeprl.cli import run
answers, update = os.fdopen(os.dup(1), "w"), dreamer_v3.train
os.dup2(2, 1)
def serve(*args, **kwargs):
    for _ in sys.stdin:
        for _ in range({UPDATES}):
            update(*args, **kwargs)
        if torch.accelerator.is_available():
            torch.accelerator.synchronize()
        print(file=answers, flush=True)
    os._exit(0)
dreamer_v3.train = serve
run()
"""


def _our_updates() -> Callable[[], None]:
    sizes = {"deter": D, "hidden": WIDTH, "units": WIDTH, "stoch": LATENTS, "discrete": LATENTS, "blocks": 4}
    env = gym.make("CartPole-v1")
    config = rl_tools.train_config(overrides={"model": sizes, "model.img_layers": 1})  # As in sheeprl's prior.
    learner = rl_tools.Learner(rl_tools.Agent(config, env.observation_space, env.action_space).to(device()))
    batch = {"observation": torch.randn(B, T, 4), "action": torch.eye(2)[torch.randint(2, (B, T))]}
    batch |= {
        "reward": torch.ones(B, T),
        **{f"is_{flag}": torch.rand(B, T) < 0.05 for flag in ("first", "last", "terminal")},
    }

    batch = {name: x.to(device()) for name, x in batch.items()}

    def updates() -> None:
        for _ in range(UPDATES):
            learner.update(batch)

    return updates


def _race(threads: int) -> Row:
    torch.set_num_threads(threads)
    env = {**os.environ, "PYTHONPATH": str(fetch_peer("sheeprl", *SHEEPRL)), "OMP_NUM_THREADS": str(threads)}
    command = [sys.executable, "-c", SERVER, *SETTINGS.split(), f"num_threads={threads}"]
    command.append(f"fabric.accelerator={device().type}")
    pipe = subprocess.PIPE
    with (
        tempfile.TemporaryDirectory() as folder,
        (Path(folder) / "log").open("w") as log,
        subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, env=env, cwd=folder, bufsize=0) as peer,
    ):

        def theirs() -> None:
            assert peer.stdin and peer.stdout
            peer.stdin.write(b"\n")
            while (line := peer.stdout.readline()) != b"\n":
                if not line:
                    raise RuntimeError(f"sheeprl stopped: {Path(log.name).read_text()[-2000:]}")

        ours = _our_updates()
        a, b = ([seconds / UPDATES for seconds in x] for x in in_turns(ours, theirs, repeats=15))
    row = {"case": f"an update, {threads} thread{'s' * (threads > 1)}", "peer": f"sheeprl {VERSION}", **compare(a, b)}
    return row | {"ours, MB": added_megabytes(ours), "target": 2}


def rl_vs_sheeprl() -> list[Row]:
    """Time an update on one thread, and on all."""
    return [_race(threads) for threads in sorted({1, torch.get_num_threads()})]
