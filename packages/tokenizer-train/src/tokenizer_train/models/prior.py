"""The class-conditional autoregressive prior over a tokenizer's tokens.

Shapes: B batch, L tokens in a row, T steps of the sequence (L and the separator), V ids, D width.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tokenizer_train.models.config import PriorConfig
from tokenizer_train.models.drawing import draw
from tokenizer_train.models.fused import linear_cross_entropy
from tokenizer_train.models.guidance import Guidance
from tokenizer_train.models.layers import full_precision
from tokenizer_train.models.layout import TokenLayout
from tokenizer_train.models.rope import line_positions, rotations
from tokenizer_train.models.transformer import INIT_STD, Transformer
from trainkeel.errors import UserError
from trainkeel.torch.kernels import Graphs, linear


class Prior(nn.Module):
    """Labels are int64 [B]; the null class is None, or the label `num_classes`."""

    def __init__(self, config: PriorConfig, layout: TokenLayout, num_classes: int = 0) -> None:
        super().__init__()
        self.config, self.layout, self.num_classes = config, layout, num_classes
        self.separators = int(config.separator and layout.prologue_length > 0)
        self.steps = layout.length + self.separators
        self.vocabulary = layout.visual_codes + layout.prologue_codes + self.separators
        self.class_token = config.condition != "label" if config.class_token == "auto" else config.class_token
        self.bos_emb = nn.Embedding(num_classes + 1 if self.class_token else 1, config.dim)
        self.semantic_emb = nn.Embedding(self.vocabulary, config.dim)
        for table in (self.bos_emb, self.semantic_emb):
            nn.init.normal_(table.weight, std=INIT_STD)
        axes = (config.head_dim, 0, 0) if config.rope_axes == "auto" else config.rope_axes
        self.ar_model = Transformer(
            config,
            rotations(line_positions(self.steps, axis=0), axes, config.token_theta),
            output_dim=None if config.tied_embedding else self.vocabulary,
            classes=None if config.condition == "none" else num_classes + 1,
            condition_dim=config.condition_dim,
            causal=True,
        )

    @property
    def _head(self) -> Tensor:
        return (self.semantic_emb if self.ar_model.out is None else self.ar_model.out).weight

    def _condition(self, labels: Tensor) -> Tensor | None:
        return labels if self.config.condition == "label" else None

    def _first_input(self, labels: Tensor) -> Tensor:
        first: Tensor = self.bos_emb(labels if self.class_token else torch.zeros_like(labels))[:, None]
        return first

    def to_sequence(self, tokens: Tensor) -> Tensor:
        """Token rows, or their first columns, in the sequence's numbering and with the separator."""
        prologue, visual = tokens[:, : self.layout.prologue_length], tokens[:, self.layout.prologue_length :]
        count = self.separators * (prologue.shape[1] == self.layout.prologue_length)
        separator = tokens.new_full((len(tokens), count), self.vocabulary - 1)
        return torch.cat([prologue + self.layout.visual_codes, separator, visual], 1)

    def forward(
        self,
        tokens: Tensor,
        labels: Tensor | None,
        prologue_one_hot: Tensor | None = None,
        hide: Tensor | None = None,
        *,
        scored: bool = False,
    ) -> Tensor:
        """Unmasked logits of each step given those before it, [B, T, V].

        Args:
            prologue_one_hot: [B, Z, Ks]; embeds the prologue in its place, so that gradients reach it.
            hide: [B] bool; in these rows every visual input becomes the separator (or, lacking one, zero).
            scored: Return `nats` in place of the logits.
        """
        if tokens.shape[1:] != (self.layout.length,):
            raise UserError(f"expected rows of {self.layout.length} tokens, got the shape {list(tokens.shape)}")
        labels = tokens.new_full((len(tokens),), self.num_classes) if labels is None else labels
        z, kv, table = self.layout.prologue_length, self.layout.visual_codes, self.semantic_emb.weight
        sequence = self.to_sequence(tokens)
        x = self.semantic_emb(sequence[:, :-1])
        if hide is not None:
            x = torch.cat([x[:, :z], torch.where(hide[:, None, None], table[-1] * self.separators, x[:, z:])], 1)
        if prologue_one_hot is not None:
            with full_precision(x):
                x = torch.cat([prologue_one_hot @ table[kv : kv + self.layout.prologue_codes], x[:, z:]], 1)
        conditioning = self.ar_model.conditioning(self._condition(labels), len(x))
        h = self.ar_model.hidden(torch.cat([self._first_input(labels), x], 1), conditioning)
        # Under autocast, only training takes the product in its dtype: scores and draws need the digits.
        device = "cpu" if h.is_meta else h.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) and h.requires_grad else h.dtype
        with full_precision(h):
            if scored:
                rows, head = h.flatten(0, 1).to(dtype), self._head.to(dtype)
                return linear_cross_entropy(rows, head, sequence.flatten()).view_as(sequence)
            return linear(h, self._head)

    def nats(
        self, tokens: Tensor, labels: Tensor | None, prologue_one_hot: Tensor | None = None, hide: Tensor | None = None
    ) -> Tensor:
        """The cross-entropy of each step, [B, T]."""
        nats: Tensor = self(tokens, labels, prologue_one_hot, hide, scored=True)
        return nats

    def loss(self, tokens: Tensor, labels: Tensor | None, prologue_one_hot: Tensor | None = None) -> Tensor:
        """The mean cross-entropy in nats."""
        return self.nats(tokens, labels, prologue_one_hot).mean()

    @torch.no_grad()
    def sample(
        self,
        labels: Tensor,
        *,
        guidance: Guidance | None = None,
        prologue_guidance: Guidance | None = None,
        temperature: float = 1.0,
        prologue_temperature: float | None = None,
        top_k: int = 0,
        top_p: float = 1.0,
        prefix: Tensor | None = None,
        generator: torch.Generator | None = None,
        cuda_graph: bool = False,
    ) -> Tensor:
        """Draw token rows [B, L] for labels [B].

        Args:
            guidance: Spans all steps, where a scale of 0 means none. With `prologue_guidance` it spans the
                separator and the visual tokens, and a scale of 0 in either span means the null class.
            temperature: 0 takes the likeliest id.
            top_k: Draw among so many likeliest ids; 0 for all.
            top_p: Then among the fewest whose probability reaches this; 0 or 1 for all.
            prefix: [B, n], the first tokens, which stay as they are.
            cuda_graph: On CUDA, record the transformer's one-token step and replay it.
        """
        layout, device, batch = self.layout, self._head.device, len(labels)
        z, kv = layout.prologue_length, layout.visual_codes
        temperatures = temperature if prologue_temperature is None else prologue_temperature, temperature
        if min(*temperatures, top_k, top_p) < 0 or top_p > 1:
            raise UserError("temperatures and top_k must be at least 0, and top_p from 0 to 1")
        labels = labels.to(device)
        if not labels.is_meta and ((labels < 0) | (labels > self.num_classes)).any():
            raise UserError(f"labels must be from 0 to {self.num_classes}, which is the null class")
        prefix = labels.new_empty(batch, 0) if prefix is None else prefix.to(device)
        layout.check(prefix, "prefix", whole=False)
        if len(prefix) != batch:
            raise UserError(f"prefix has {len(prefix)} rows for {batch} labels")

        scales = self._scales(guidance, prologue_guidance)
        copies = 2 if self.num_classes and any(s != 1 for s in scales) else 1  # The second is for the null class.
        labels = torch.cat([labels, torch.full_like(labels, self.num_classes)][:copies])
        conditioning = self.ar_model.conditioning(self._condition(labels))
        cache = self.ar_model.new_cache(len(labels), self.steps)
        source = device if generator is None else generator.device
        uniform = torch.rand(batch, self.steps, generator=generator, device=source).to(device)

        known = self.to_sequence(prefix)
        sequence = F.pad(known, (0, self.steps - known.shape[1]), value=self.vocabulary - 1)
        x = torch.cat([self._first_input(labels), self.semantic_emb(known).repeat(copies, 1, 1)], 1)
        graphs, positions = Graphs(), torch.arange(self.steps, device=device)[:, None]

        def decode(x: Tensor, position: Tensor) -> list[Tensor]:
            return [self.ar_model.hidden_at(x, position, conditioning, cache)]

        for step in range(known.shape[1], self.steps):
            if cuda_graph and step > known.shape[1]:
                h = graphs.run("decode", decode, x, positions[step])[0][:, -1]
            else:
                h = self.ar_model.hidden(x, conditioning, cache)[:, -1]
            if not z <= step < z + self.separators:
                # The head is linear: guide the hidden states, then project once, onto this segment's ids only.
                h = torch.lerp(h[batch:], h[:batch], scales[step]) if copies == 2 else h
                first, count = (kv, layout.prologue_codes) if step < z else (0, kv)
                with full_precision(h):
                    logits = F.linear(h, self._head[first : first + count])
                sequence[:, step] = first + draw(logits, uniform[:, step, None], temperatures[step >= z], top_k, top_p)
            x = self.semantic_emb(sequence[:, step, None]).repeat(copies, 1, 1)
        return torch.cat([sequence[:, :z] - kv, sequence[:, z + self.separators :]], 1)

    def _scales(self, guidance: Guidance | None, prologue_guidance: Guidance | None) -> list[float]:
        if prologue_guidance is None:
            return guidance.scales(self.steps) if guidance and guidance.scale != 0 else [1.0] * self.steps
        z = self.layout.prologue_length
        if z == 0:
            raise UserError("prologue_guidance was given, but these tokens have no prologue")
        return prologue_guidance.scales(z) + (guidance or Guidance(1.0)).scales(self.steps - z)
