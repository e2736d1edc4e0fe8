"""Warns about names in a user's file that differ so little that one is probably a typo."""

import logging
import unicodedata
from collections.abc import Iterable

log = logging.getLogger(__name__)


def warn_of_lookalikes(names: Iterable[str], where: str, kind: str) -> None:
    """Warn about the first two names that differ only in case, spacing or a final dot. They are not merged."""
    seen: dict[str, str] = {}
    for name in names:
        folded = " ".join(unicodedata.normalize("NFKC", name).casefold().split()).rstrip(".")
        if (earlier := seen.setdefault(folded, name)) != name:
            log.warning(
                "%s: %r and %r are treated as different %s; if they are the same, use one spelling",
                where,
                earlier,
                name,
                kind,
            )
            return
