from trainkeel import RunConfig
from trainkeel.torch import Runtime
from trainkeel.vision.fidelity import Scorer


def fid(samples, reference, features="inception", **options):
    """Return all scores of one source against another."""
    scorer = Scorer(features, Runtime(RunConfig(device="cpu")), **options)
    return scorer.compare(scorer.of_source(samples), scorer.of_source(reference))
