"""Reads the settings that belong to the whole process."""

import logging
import os
import random
import signal
import sys
import warnings
from pathlib import Path

import numpy as np
import torch
from omegaconf.basecontainer import BaseContainer
from PIL import Image, ImageFile

backends = torch.backends
OPERATIONS = (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn)
LOGGERS = (None, "trainkeel", "tokenizer_train", "lsgm_utils", "layered_flux", "rl_tools", "mdn_jax")


def tf32_in_use():
    """Return whether matmuls, convolutions and RNNs would use TF32 on a GPU. The kernels read these values."""
    return [operation.fp32_precision == "tf32" for operation in OPERATIONS]


def _or_error(read):
    try:
        return read()
    except RuntimeError:
        return "raises"


def precisions():
    """Return all that can be seen of both TF32 interfaces, and of how they would answer a later change."""
    flags = (lambda: backends.cuda.matmul.allow_tf32, lambda: backends.cudnn.allow_tf32)
    seen = [_or_error(read) for read in (torch.get_float32_matmul_precision, *flags)]
    own = backends.fp32_precision
    for value in ("ieee", "tf32", own):
        backends.fp32_precision = value
        seen.append([part.fp32_precision for part in (backends.cudnn, backends.mkldnn.matmul, *OPERATIONS)])
    return own, seen


def snapshot():
    jax = sys.modules.get("jax")
    return {
        "precisions": precisions(),
        "deterministic": (torch.get_deterministic_debug_mode(), backends.cudnn.deterministic, backends.cudnn.benchmark),
        "torch": (torch.get_num_threads(), torch.get_default_dtype(), torch.is_grad_enabled()),
        "generators": (random.getstate(), np.random.get_state()[1].tobytes(), torch.get_rng_state().tolist()),
        "numpy": (np.geterr(), np.random.get_state()[2:]),
        "jax": jax and dict(jax.config.values),
        "environment": dict(os.environ),
        "paths": (list(sys.path), Path.cwd()),
        "warnings": list(warnings.filters),
        "logging": [(x.level, x.propagate, list(x.handlers)) for x in map(logging.getLogger, LOGGERS)],
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "output": (sys.stdout, sys.stderr, sys.stdout.errors),
        "Pillow": (Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES),
        "OmegaConf": dict(BaseContainer._resolvers),
    }
