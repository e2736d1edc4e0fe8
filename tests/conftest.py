import logging

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _plain_logging():
    """A command that ran in this process has pointed the loggers at standard error, away from caplog."""
    for name in ("trainkeel", "tokenizer_train", "mdn_jax"):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [], True
        logger.setLevel(logging.INFO)
