import json
import logging
import os

import pytest
from hypothesis import settings

# Before torch is imported. The tests' other processes have one thread too, so that both round alike.
os.environ["OMP_NUM_THREADS"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _plain_logging():
    """Let caplog see every package's notes, whatever an earlier test has done to the loggers."""
    for name in ("trainkeel", "tokenizer_train", "mdn_jax", "rl_tools", "lsgm_utils", "layered_flux"):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [], True
        logger.setLevel(logging.INFO)


@pytest.fixture
def command(main, capsys):
    """Run the folder's `main` fixture here; returns what it printed, parsed if that is JSON."""

    def call(*words):
        capsys.readouterr()
        status, (out, error) = main([str(word) for word in words]), capsys.readouterr()
        assert status == 0, error
        return json.loads(out) if out.startswith("{") else out

    return call


@pytest.fixture
def refused(main, capsys):
    """Run the command line here, see it exit with 2 and one line, and return that line."""

    def call(*words):
        capsys.readouterr()
        status, (out, error) = main([str(word) for word in words]), capsys.readouterr()
        assert (status, out, error.count("\n")) == (2, "", 1), error
        return error

    return call
