"""Does an agent do better on an unknown pendulum if its simulator is first fitted to a few noisy swings?

mdn-jax infers the mass and the length. rl-tools trains one agent on draws from that posterior, one on the prior's
mean, and one on the true pendulum. All three are tested on the true one.
"""

from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from gymnasium.envs.classic_control import PendulumEnv

import mdn_jax
import rl_tools
from tools.recipes.study import complete, main, publish, with_error

PARAMETERS = ("mass", "length")
LOW, HIGH = 0.4, 1.6  # The uniform prior of each. Its mean is Gymnasium's Pendulum-v1.
TRUTH = np.array([0.6, 1.45])
TORQUES, STEPS, NOISE = (-2.0, 0.0, 2.0), 10, 0.1  # Three swings of half a second; the angle's noise in radians.


class Pendulum(PendulumEnv):
    """Each episode has the mass and the length of a random row of `systems`, [n, 2]. The agent is not told which."""

    def __init__(self, systems: np.ndarray) -> None:
        super().__init__()
        self.systems = systems

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        start = super().reset(seed=seed, options=options)
        self.m, self.l = self.np_random.choice(self.systems)
        return start


def swings(rng: np.random.Generator, theta: np.ndarray) -> np.ndarray:
    """The noisy angles of a pendulum that is let go from the horizontal, once under each constant torque."""
    pendulum, angles = Pendulum(theta[None]), []
    pendulum.m, pendulum.l = theta
    for torque in TORQUES:
        pendulum.state = np.array([np.pi / 2, 0.0])
        for _ in range(STEPS):
            pendulum.step(np.array([torque]))  # type: ignore[no-untyped-call]
            angles.append(pendulum.state[0])
    return rng.normal(angles, NOISE)


def recipe(out: Path, tiny: bool = False, seeds: int = 3) -> dict[str, Any]:
    task = mdn_jax.Task(lambda rng: rng.uniform(LOW, HIGH, 2), swings, PARAMETERS, support=[(LOW, HIGH)] * 2)
    fitting = {"run.steps": 20, "model.residual": False} if tiny else {"run.steps": 60, "data.simulations": 4000}
    complete(mdn_jax.train, out / "identify", preset="tiny" if tiny else "cpu", overrides=fitting, task=task)
    posterior = mdn_jax.load_model(out / "identify")

    length = {"run.steps": 4} if tiny else {"env.steps": 21_000, "run.eval_every": 125, "eval.episodes": 10}
    settings = {"env.time_limit": 30 if tiny else 200, "env.action_repeat": 3, **length}
    episodes = 4 if tiny else 100
    inferred, returns = [], dict[str, list[float]]()
    for seed in range(seeds):
        observed = swings(np.random.default_rng(seed), TRUTH)
        draws = np.asarray(posterior.sample(jax.random.key(seed), observed, 1000), float)
        for name, true, (low, median, high) in zip(
            PARAMETERS, TRUTH, np.quantile(draws, [0.05, 0.5, 0.95], 0).T.round(2).tolist(), strict=True
        ):
            inferred.append({"seed": seed, "parameter": name, "true": true, "5%": low, "median": median, "95%": high})
        trained_on = {"prior-mean": np.full((1, 2), (LOW + HIGH) / 2), "posterior": draws, "truth": TRUTH[None]}
        for name, systems in trained_on.items():
            # The best checkpoint is chosen in the agent's own simulator, so the true pendulum is only ever a test.
            run, env = out / f"{name}-{seed}", partial(Pendulum, systems)
            overrides = settings | {"run.seed": seed}
            complete(rl_tools.train, run, preset="tiny" if tiny else "cpu", overrides=overrides, env=env)
            test = rl_tools.evaluate(run, env=partial(Pendulum, TRUTH[None]), overrides={"eval.episodes": episodes})
            returns.setdefault(name, []).append(test["mean_return"])

    gains = {name: np.subtract(values, returns["prior-mean"]).tolist() for name, values in returns.items()}
    table = [
        {
            "trained on": name,
            "return": with_error(values, 0),
            "gain over prior-mean": "" if name == "prior-mean" else with_error(gains[name], 0),
            **{f"seed {seed}": round(value) for seed, value in enumerate(values)},
        }
        for name, values in returns.items()
    ]
    sections = {
        "Question": __doc__,
        f"Return on the true pendulum in {episodes} episodes: mean ± standard error over seeds": table,
        "The posterior, from each seed's own swings": inferred,
    }
    return publish(out, "Identify, then control", sections, {"returns": returns, "posterior": inferred})


if __name__ == "__main__":
    main(recipe, __doc__)
