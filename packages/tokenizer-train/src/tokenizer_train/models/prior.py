"""The class-conditional autoregressive prior over a tokenizer's tokens.

Shapes: B batch, L tokens in a row, T steps of the sequence (L and any separator), V vocabulary, D width,
Z prologue tokens, Ks prologue codes. `layout.py` explains how rows and sequences are numbered.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tokenizer_train.models.config import PriorConfig
from tokenizer_train.models.cross_entropy import linear_cross_entropy
from tokenizer_train.models.guidance import Guidance
from tokenizer_train.models.layers import full_precision, matmul_dtype
from tokenizer_train.models.layout import TokenLayout
from tokenizer_train.models.rope import line_positions, rotations
from tokenizer_train.models.sampling import sample_ids
from tokenizer_train.models.transformer import INIT_STD, Transformer
from trainkeel.errors import UserError
from trainkeel.torch.kernels import Graphs, linear


class Prior(nn.Module):
    """A causal transformer that predicts each token from the class and the tokens before it.

    Args:
        config: The size of the network.
        layout: The layout of the tokens that it models.
        num_classes: The number of classes. The label `num_classes` itself is the null class, which means no label.

    Example:
        >>> prior = Prior(PriorConfig(layers=1, dim=16, heads=2), TokenLayout(6, 32), num_classes=10)
        >>> labels = torch.tensor([3, 7])
        >>> tokens = prior.sample(labels, guidance=Guidance(2.0))
        >>> tokens.shape
        torch.Size([2, 6])
        >>> prior.loss(tokens, labels).backward()
    """

    def __init__(self, config: PriorConfig, layout: TokenLayout, num_classes: int = 0) -> None:
        super().__init__()
        self.config, self.layout, self.num_classes = config, layout, num_classes
        self.separators = int(config.separator and layout.prologue_length > 0)
        self.steps = layout.length + self.separators
        self.vocabulary = layout.visual_codes + layout.prologue_codes + self.separators
        self._visual_ids = slice(0, layout.visual_codes)
        self._prologue_ids = slice(layout.visual_codes, layout.visual_codes + layout.prologue_codes)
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
        """The weight of the output layer, [V, D]."""
        return (self.semantic_emb if self.ar_model.out is None else self.ar_model.out).weight

    def _condition(self, labels: Tensor) -> Tensor | None:
        return labels if self.config.condition == "label" else None

    def _first_input(self, labels: Tensor) -> Tensor:
        first: Tensor = self.bos_emb(labels if self.class_token else torch.zeros_like(labels))[:, None]
        return first

    def to_sequence(self, tokens: Tensor) -> Tensor:
        """Renumber token rows for the prior's single vocabulary, and insert the separator.

        Args:
            tokens: Token rows [B, L], or their first columns.

        Returns:
            The sequences [B, T], or their first columns.
        """
        prologue, visual = tokens[:, : self.layout.prologue_length], tokens[:, self.layout.prologue_length :]
        separators = self.separators if prologue.shape[1] == self.layout.prologue_length else 0
        separator = tokens.new_full((len(tokens), separators), self.vocabulary - 1)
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
        """Predict each step of the sequence from those before it.

        Args:
            tokens: Token rows, int64 [B, L].
            labels: Classes, int64 [B]. None gives every row the null class.
            prologue_one_hot: One-hot vectors [B, Z, Ks] to embed in place of the prologue's ids, so that gradients
                reach the tokenizer.
            hide: A mask [B] of rows whose visual inputs are replaced by the separator, or by zeros if there is none.
            scored: Whether to return the result of `nats` instead of the logits.

        Returns:
            Logits over the whole vocabulary, [B, T, V].

        Raises:
            UserError: If the rows have the wrong length.
        """
        if tokens.shape[1:] != (self.layout.length,):
            raise UserError(f"expected rows of {self.layout.length} tokens, got the shape {list(tokens.shape)}")
        labels = tokens.new_full((len(tokens),), self.num_classes) if labels is None else labels
        z = self.layout.prologue_length
        sequence = self.to_sequence(tokens)
        x = self.semantic_emb(sequence[:, :-1])  # [B, T − 1, D]
        if hide is not None:
            blank = self.semantic_emb.weight[-1] * self.separators
            x = torch.cat([x[:, :z], torch.where(hide[:, None, None], blank, x[:, z:])], 1)
        if prologue_one_hot is not None:
            with full_precision(x):
                x = torch.cat([prologue_one_hot @ self.semantic_emb.weight[self._prologue_ids], x[:, z:]], 1)
        conditioning = self.ar_model.conditioning(self._condition(labels), len(x))
        h = self.ar_model.hidden(torch.cat([self._first_input(labels), x], 1), conditioning)  # [B, T, D]
        # Only training runs the output layer in mixed precision. Scores and samples need all the digits.
        dtype = matmul_dtype(h) if h.requires_grad else h.dtype
        with full_precision(h):
            if scored:
                nats = linear_cross_entropy(h.flatten(0, 1).to(dtype), self._head.to(dtype), sequence.flatten())
                return nats.view_as(sequence)
            return linear(h, self._head)

    def nats(
        self, tokens: Tensor, labels: Tensor | None, prologue_one_hot: Tensor | None = None, hide: Tensor | None = None
    ) -> Tensor:
        """Compute the cross-entropy of each step of the sequence.

        Args:
            tokens: Token rows, int64 [B, L].
            labels: Classes, int64 [B]. None gives every row the null class.
            prologue_one_hot: One-hot vectors [B, Z, Ks] to embed in place of the prologue's ids, so that gradients
                reach the tokenizer.
            hide: A mask [B] of rows whose visual inputs are replaced by the separator, or by zeros if there is none.

        Returns:
            Nats, [B, T].
        """
        nats: Tensor = self(tokens, labels, prologue_one_hot, hide, scored=True)
        return nats

    def loss(self, tokens: Tensor, labels: Tensor | None, prologue_one_hot: Tensor | None = None) -> Tensor:
        """Compute the training loss.

        Args:
            tokens: Token rows, int64 [B, L].
            labels: Classes, int64 [B]. None gives every row the null class.
            prologue_one_hot: One-hot vectors [B, Z, Ks] to embed in place of the prologue's ids, so that gradients
                reach the tokenizer.

        Returns:
            The mean cross-entropy of all steps, in nats.
        """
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
        """Sample token rows, one token at a time, with a KV cache.

        Args:
            labels: The class of each row, int64 [B].
            guidance: Classifier-free guidance over all steps, where a scale of 0 means no guidance. If
                `prologue_guidance` is given, this covers only the separator and the visual tokens.
            prologue_guidance: Guidance for the prologue. With it, a scale of 0 in either span means the null class.
            temperature: The logits are divided by this. 0 takes the likeliest id.
            prologue_temperature: The prologue's temperature, if it differs from `temperature`.
            top_k: Sample among this many of the likeliest ids. 0 means all.
            top_p: Of those, sample among the fewest whose probability reaches this. 0 or 1 means all.
            prefix: The first n tokens of each row, [B, n], which are kept as they are.
            generator: The source of randomness. By default, it is torch's global generator.
            cuda_graph: Whether to record the transformer's one-token step on CUDA, and replay it.

        Returns:
            Token rows, int64 [B, L].

        Raises:
            UserError: If a label, the prefix or a setting is out of range.
        """
        layout, device, batch = self.layout, self._head.device, len(labels)
        z = layout.prologue_length
        if prologue_temperature is None:
            prologue_temperature = temperature
        if min(temperature, prologue_temperature, top_k, top_p) < 0 or top_p > 1:
            raise UserError("temperatures and top_k must be at least 0, and top_p from 0 to 1")
        labels = labels.to(device)
        if not labels.is_meta and ((labels < 0) | (labels > self.num_classes)).any():
            raise UserError(f"labels must be from 0 to {self.num_classes}, which is the null class")
        prefix = labels.new_empty(batch, 0) if prefix is None else prefix.to(device)
        layout.check(prefix, "prefix", whole=False)
        if len(prefix) != batch:
            raise UserError(f"prefix has {len(prefix)} rows for {batch} labels")

        scales = self._scales(guidance, prologue_guidance)
        is_guided = self.num_classes > 0 and any(scale != 1 for scale in scales)
        copies = 2 if is_guided else 1
        if is_guided:  # A second copy of the batch runs with the null class.
            labels = torch.cat([labels, torch.full_like(labels, self.num_classes)])
        conditioning = self.ar_model.conditioning(self._condition(labels))
        cache = self.ar_model.new_cache(len(labels), self.steps)
        noise_device = device if generator is None else generator.device
        uniform = torch.rand(batch, self.steps, generator=generator, device=noise_device).to(device)

        known = self.to_sequence(prefix)
        # The rest is filled with the separator's id, so that the separator's step needs no sampling.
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
                # The output layer is linear, so the hidden states can be guided first and projected only once.
                if is_guided:
                    h = torch.lerp(h[batch:], h[:batch], scales[step])
                allowed = self._prologue_ids if step < z else self._visual_ids
                with full_precision(h):
                    logits = F.linear(h, self._head[allowed])
                step_temperature = prologue_temperature if step < z else temperature
                ids = sample_ids(logits, uniform[:, step, None], step_temperature, top_k, top_p)
                sequence[:, step] = allowed.start + ids
            x = self.semantic_emb(sequence[:, step, None]).repeat(copies, 1, 1)
        return self._to_tokens(sequence)

    def _to_tokens(self, sequence: Tensor) -> Tensor:
        """Undo `to_sequence`."""
        z = self.layout.prologue_length
        return torch.cat([sequence[:, :z] - self.layout.visual_codes, sequence[:, z + self.separators :]], 1)

    def _scales(self, guidance: Guidance | None, prologue_guidance: Guidance | None) -> list[float]:
        """Return the guidance scale of each step of the sequence."""
        if prologue_guidance is None:
            return guidance.scales(self.steps) if guidance and guidance.scale != 0 else [1.0] * self.steps
        z = self.layout.prologue_length
        if z == 0:
            raise UserError("prologue_guidance was given, but these tokens have no prologue")
        return prologue_guidance.scales(z) + (guidance or Guidance(1.0)).scales(self.steps - z)
