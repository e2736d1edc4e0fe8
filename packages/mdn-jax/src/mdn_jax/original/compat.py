"""Names that are kept only so that the original's scripts run with one changed import."""

WORDS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def str2bool(flag: str | bool) -> bool:
    """An argparse `type` for true/false, yes/no or 1/0, in any case."""
    if (word := str(flag).strip().lower()) not in WORDS:
        raise ValueError(f"{flag!r} is not one of {', '.join(WORDS)}")
    return WORDS[word]
