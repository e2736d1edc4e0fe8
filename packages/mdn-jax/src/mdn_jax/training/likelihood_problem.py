"""What training a likelihood needs: θ scaled as its input, x transformed as its target, and the prior's density."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from mdn_jax.data.simulations import Simulations
from mdn_jax.distributions.fitting import fit_mixture
from mdn_jax.models.likelihood import LikelihoodNetworks, observe, straighten, unbend
from mdn_jax.models.networks import Weights
from mdn_jax.models.scaling import Scaling, fit_scaling
from mdn_jax.runtime.compiling import compiled
from mdn_jax.training.problem import MAX_LINEAR_ROWS, Batch, Problem, linear_fit

PRIOR_COMPONENTS = (1, 2, 4, 8, 16)


@dataclass(frozen=True, kw_only=True)
class LikelihoodProblem(Problem):
    """A problem whose batches have the scaled θ as `x`, and the `Observed` columns as `t`."""

    networks: LikelihoodNetworks

    def fit_statistics(self, weights: Weights) -> Weights:
        """Fit the statistics of the `inputs` and the `observed` columns, and the density of the linked `prior`."""
        columns, whole = self._columns(self.train, weights), np.array(self.networks.whole)
        least, most = columns.min(0), columns.max(0)
        observed = {"whole": whole, "least": least, "most": most, "log": ~whole & (least > 0)}
        observed = {name: value.astype(np.float32) for name, value in observed.items()}
        observed["root"] = (whole & (least >= 0)).astype(np.float32)
        scaling = fit_scaling(np.asarray(compiled(straighten)(observed, columns)))
        inputs = fit_scaling(np.asarray(unbend(self.spec.supports, self.linked(self.train))))
        prior = fit_mixture(self.linked(self.from_prior or self.train)[:MAX_LINEAR_ROWS], PRIOR_COMPONENTS)
        return {"observed": observed | {"scaling": scaling._asdict()}, "inputs": inputs._asdict(), "prior": prior}

    def scaled(self, weights: Weights) -> tuple[Batch, Batch]:
        def scale(stats: Weights, linked: Any, columns: Any) -> Batch:
            inputs = Scaling(**stats["inputs"]).forward(unbend(self.spec.supports, linked))[0]
            return Batch(inputs, observe(stats["observed"], columns), np.zeros(len(linked), np.float32))

        splits = self.train, self.validation
        linked = np.concatenate([self.linked(data) for data in splits])
        columns = np.concatenate([self._columns(data, weights) for data in splits])
        return self._split(jax.device_get(compiled(scale)(weights["likelihood"], linked, columns)))

    def example_input(self) -> Any:
        return np.zeros((1, len(self.spec.names)), np.float32)

    def base(self, train: Batch, residual: bool) -> Weights:
        base = linear_fit(train.x[:MAX_LINEAR_ROWS], train.t.value[:MAX_LINEAR_ROWS], residual)
        base["logit_offsets"] = np.zeros(self.networks.config.components or 1)
        return {name: array.astype(np.float32) for name, array in base.items()}

    def _columns(self, data: Simulations, weights: Weights) -> NDArray[np.float32]:
        centred = self.spec.layout.accept(data.x, weights["x"], check=False)
        return self.spec.layout.columns(centred)[:, self.networks.columns].astype(np.float32)
