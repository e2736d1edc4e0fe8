"""The sizes that the original derives from the name of a data set."""

import math
import re

DIGITS = ("mnist", "omniglot")
SMALL = (*DIGITS, "cifar10")
LARGE = ("celeba_256", "ffhq", "lsun_church_256")


def get_input_size(dataset: str) -> int:
    """Look up the side of the VAE's input.

    Args:
        dataset: The original's name for a data set, such as "cifar10" or "celeba_256".

    Returns:
        The side in pixels. Images of 28×28 are padded to 32.

    Raises:
        NotImplementedError: If the data set is unknown.
    """
    if sized := re.fullmatch(r"(?:celeba|imagenet|lsun).*_([1-9][0-9]*)", dataset):
        return int(sized[1])
    if dataset not in (*SMALL, "ffhq"):
        known = "mnist, omniglot, cifar10, ffhq, celeba_N, imagenet_N, lsun_NAME_N"
        raise NotImplementedError(f"unknown data set {dataset!r}; known: {known}")
    return 256 if dataset == "ffhq" else 32


def num_output(dataset: str) -> int:
    """Count the values of an image that are scored.

    Args:
        dataset: The original's name for a data set.

    Returns:
        Channels × height × width, without padding.

    Raises:
        NotImplementedError: If the data set is unknown.
    """
    return 784 if dataset in DIGITS else 3 * get_input_size(dataset) ** 2


def get_bpd_coeff(dataset: str) -> float:
    """Compute the factor from nats per image to bits per dimension.

    Args:
        dataset: The original's name for a data set.

    Returns:
        1 / (dimensions · ln 2).

    Raises:
        NotImplementedError: If the data set is unknown.
    """
    return 1 / (num_output(dataset) * math.log(2))


def get_channel_multiplier(dataset: str, num_scales: int) -> tuple[int, ...]:
    """Look up the relative widths of the prior's levels.

    Args:
        dataset: The original's name for a data set.
        num_scales: The number of levels. It matters only for the data sets of 256×256.

    Returns:
        The factor on the width at each level.

    Raises:
        NotImplementedError: If the original defines no prior for the data set.
        ValueError: If it defines none with this number of levels.
    """
    levels = len(get_attention_scales(dataset))
    if dataset not in LARGE:
        return (1,) * levels
    if num_scales not in (3, 4, 5):
        raise ValueError(f"the prior for {dataset} has 3, 4 or 5 scales, not {num_scales}")
    return {3: (1, 1, 1), 4: (1, 2, 2, 2), 5: (1, 1, 2, 2, 2)}[num_scales]


def get_attention_scales(dataset: str) -> tuple[bool, ...]:
    """Look up which levels of the prior have attention, according to the original's table.

    Args:
        dataset: The original's name for a data set.

    Returns:
        One flag for each level.

    Raises:
        NotImplementedError: If the original defines no prior for the data set.
    """
    if dataset in LARGE:
        return False, False, True, False, False
    if dataset not in SMALL:
        raise NotImplementedError(f"no prior is defined for {dataset!r}, only for {', '.join(SMALL + LARGE)}")
    return (True, False) if dataset == "mnist" else (True, False, False)
