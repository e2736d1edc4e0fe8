"""trainkeel's config, logs and checkpoints in a loop of your own: python own_loop.py DIR [key=value ...]"""

import sys
from dataclasses import dataclass

import torch

from trainkeel import Run, RunConfig, load_config
from trainkeel.torch import Batches


@dataclass(frozen=True)
class Config:
    run: RunConfig = RunConfig(steps=300, save_every=20)
    lr: float = 1e-2
    workers: int = 0


class NoisySine(torch.utils.data.Dataset[tuple[torch.Tensor, torch.Tensor]]):
    def __len__(self) -> int:
        return 500

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        x = torch.tensor([index / 100 - 2.5])
        return x, x.sin() + 0.1 * torch.randn(1)  # Random, and the same after a resume.


def main(out: str, *overrides: str) -> None:
    config = load_config(Config, overrides=overrides)
    torch.manual_seed(config.run.seed)
    model = torch.nn.Sequential(torch.nn.Linear(1, 64), torch.nn.Tanh(), torch.nn.Dropout(0.05), torch.nn.Linear(64, 1))
    optimizer = torch.optim.AdamW(model.parameters(), config.lr)
    batches = Batches(NoisySine(), batch_size=32, seed=config.run.seed, workers=config.workers)
    state = {"model": model, "optimizer": optimizer}
    with Run(out, config) as run:
        for step in range(run.restore(state) + 1, config.run.steps + 1):
            run.seed(step)
            x, y = batches.at(step)
            loss = (model(x) - y).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            run.log(step, {"loss": loss})
            stop = run.should_stop()
            if stop or step % config.run.save_every == 0 or step == config.run.steps:
                run.save(step, state)
            if stop:
                break


if __name__ == "__main__":
    main(*sys.argv[1:])
