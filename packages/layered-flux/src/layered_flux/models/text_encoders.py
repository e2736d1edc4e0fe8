"""Encode prompts as FLUX takes them: CLIP's pooled output, and T5's tokens padded without a mask."""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from layered_flux.models.inputs import Text

log = logging.getLogger(__name__)
CLIP_LENGTH = 77
KEPT = 260  # The number of cached prompts, which is enough for a run's evaluations and the empty prompt.


class Encoders(NamedTuple):
    clip_tokenizer: Any
    clip: Any
    t5_tokenizer: Any
    t5: Any


class PromptEncoder:
    """Encodes prompts. It loads the encoders on first use, and keeps the most recent embeddings on the CPU."""

    def __init__(self, load: Callable[[], Encoders], device: torch.device) -> None:
        self._load, self._device = load, device
        self._encoders: Encoders | None = None
        self._kept: dict[tuple[str, int], Text] = {}
        self._warned = False

    @property
    def loaded(self) -> bool:
        return self._encoders is not None

    def unload(self) -> None:
        """Free the encoders. Cached prompts stay, and a new prompt loads the encoders again."""
        self._encoders = None

    def __call__(self, prompt: str, length: int) -> Text:
        text = self._kept.pop((prompt, length), None) or self._encode(prompt, length)
        self._kept[prompt, length] = text
        if len(self._kept) > KEPT:
            del self._kept[next(iter(self._kept))]
        return text

    @torch.no_grad()
    def _encode(self, prompt: str, length: int) -> Text:
        if self._encoders is None:
            with torch.random.fork_rng(devices=[]):  # The time of loading must not affect a run's dropout.
                self._encoders = self._load()
        clip_tokenizer, clip, t5_tokenizer, t5 = self._encoders

        def ids(tokenizer: Any, count: int) -> Any:
            found = tokenizer(prompt, padding="max_length", max_length=count, truncation=True, return_tensors="pt")
            return found.input_ids.to(self._device)

        if not self._warned and len(t5_tokenizer(prompt, max_length=length + 1, truncation=True).input_ids) > length:
            log.warning("prompts are cut to model.text_length=%d tokens, such as %r", length, prompt[:60])
            self._warned = True
        with torch.autocast(self._device.type, enabled=False):
            pooled = clip(ids(clip_tokenizer, CLIP_LENGTH)).pooler_output
            return Text(t5(ids(t5_tokenizer, length))[0][0].cpu(), pooled[0].cpu())
