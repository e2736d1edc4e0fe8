"""What the original derives from the name of a data set."""

import math
import re

DIGITS = ("mnist", "omniglot")
LARGE = ("celeba_256", "ffhq", "lsun_church_256")


def get_input_size(dataset: str) -> int:
    """The side of the VAE's input; 28×28 data is padded to 32."""
    if sized := re.fullmatch(r"(?:celeba|imagenet|lsun).*_([1-9][0-9]*)", dataset):
        return int(sized[1])
    if dataset not in (*DIGITS, "cifar10", "ffhq"):
        known = "mnist, omniglot, cifar10, ffhq, celeba_N, imagenet_N, lsun_NAME_N"
        raise NotImplementedError(f"unknown data set {dataset!r}; known: {known}")
    return 256 if dataset == "ffhq" else 32


def num_output(dataset: str) -> int:
    """The number of values in an image that are scored."""
    return 784 if dataset in DIGITS else 3 * get_input_size(dataset) ** 2


def get_bpd_coeff(dataset: str) -> float:
    """From nats per image to bits per dimension."""
    return 1 / (num_output(dataset) * math.log(2))


def get_channel_multiplier(dataset: str, num_scales: int) -> tuple[int, ...]:
    """The prior's relative width at each level."""
    levels = len(get_attention_scales(dataset))
    if dataset not in LARGE:
        return (1,) * levels
    if num_scales not in (3, 4, 5):
        raise ValueError(f"the prior for {dataset} has 3, 4 or 5 scales, not {num_scales}")
    return {3: (1, 1, 1), 4: (1, 2, 2, 2), 5: (1, 1, 2, 2, 2)}[num_scales]


def get_attention_scales(dataset: str) -> tuple[bool, ...]:
    if dataset in LARGE:
        return False, False, True, False, False
    if dataset not in (*DIGITS, "cifar10"):
        raise NotImplementedError(
            f"no prior is defined for {dataset!r}, only for {', '.join((*DIGITS, 'cifar10', *LARGE))}"
        )
    return (True, False) if dataset == "mnist" else (True, False, False)
