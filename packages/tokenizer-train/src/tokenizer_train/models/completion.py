"""Filling the holes of images with an autoregressive prior.

The tokens of the known patches are kept, and the others are sampled. The prior reads in one direction, so a particle
filter lets the known tokens after a hole count too (Doucet et al., 2001): it keeps several candidates for each row, and
favours those under which these tokens are likely.

Shapes: B images, P particles of each, L tokens in a row, T steps of the sequence.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenizer_train.models.generator import ImageGenerator
from tokenizer_train.models.layers import full_precision
from tokenizer_train.models.prior import Prior
from tokenizer_train.models.sampling import sample_ids

# The encoder looks beyond a patch, so the known tokens depend on what stands in the hole. The second round encodes the
# first one's completion there, which is more like a training image than the smooth first guess.
ROUNDS = 2
PARTICLES = 8
RESAMPLE_EVERY = 4  # Resampling copies the KV cache, which costs more than a step.
MAX_CACHED_TOKENS = 2**17  # Rows are filtered in groups, whose particles hold about this many tokens.


def complete_images(model: ImageGenerator, images: Tensor, hidden: Tensor, generator: torch.Generator) -> Tensor:
    """Return images [B, C, H, W] whose `hidden` pixels, bool [B, 1, H, W], are drawn without a class."""
    tokenizer, config = model.tokenizer, model.tokenizer.config
    # A patch that is at least half known keeps its tokens. The first guess stands in for the rest of its pixels.
    known = F.avg_pool2d(hidden.float(), config.patch_size).flatten(1) <= 0.5
    known = F.pad(known.repeat_interleave(config.codes_per_patch, 1), (tokenizer.layout.prologue_length, 0))
    rows = max(1, MAX_CACHED_TOKENS // (PARTICLES * model.prior.steps))
    for _ in range(ROUNDS):
        groups = zip(tokenizer.encode(images).split(rows), known.split(rows), strict=True)
        decoded = tokenizer.decode(torch.cat([complete_tokens(model.prior, *group, generator) for group in groups]))
        images = torch.where(hidden, decoded.float().clamp(-1, 1), images)
    return decoded


@torch.no_grad()
def complete_tokens(
    prior: Prior, tokens: Tensor, known: Tensor, generator: torch.Generator, particles: int = PARTICLES
) -> Tensor:
    """Return token rows [B, L] that agree with `tokens` where `known` [B, L] is true. No prologue token is known."""
    if not (known[:, 1:] & ~known[:, :-1]).any():  # Nothing known follows a hole, so plain sampling is exact.
        particles = 1
    layout, device = prior.layout, tokens.device
    z, count = layout.prologue_length, len(tokens) * particles
    sequence = prior.to_sequence(tokens).repeat_interleave(particles, 0)
    known = torch.cat([known[:, :z], known.new_ones(len(known), prior.separators), known[:, z:]], 1)
    first = int(known.all(0).cumprod(0).sum())  # The steps that all rows know are read in one pass.
    known = known.repeat_interleave(particles, 0)
    uniform = torch.rand(count, prior.steps, generator=generator).to(device)
    offsets = torch.rand(len(tokens), prior.steps + 1, generator=generator).to(device)

    conditioning, cache = prior.ar_model.conditioning(None), prior.ar_model.new_cache(count, prior.steps)
    null = tokens.new_full((count,), prior.num_classes)
    x = torch.cat([prior._first_input(null), prior.semantic_emb(sequence[:, :first])], 1)
    log_weights = torch.zeros(len(tokens), particles, device=device)
    for step in range(first, prior.steps):
        h = prior.ar_model.hidden(x, conditioning, cache)[:, -1]
        if not z <= step < z + prior.separators:
            allowed = prior._prologue_ids if step < z else prior._visual_ids
            with full_precision(h):
                log_p = F.linear(h, prior._head[allowed]).log_softmax(-1)
            drawn = sample_ids(log_p, uniform[:, step, None], temperature=1, top_k=0, top_p=1)
            ids = torch.where(known[:, step], sequence[:, step] - allowed.start, drawn)
            sequence[:, step] = allowed.start + ids
            log_weights += (log_p.gather(1, ids[:, None])[:, 0] * known[:, step]).view_as(log_weights)
        if particles > 1 and (step + 1 - first) % RESAMPLE_EVERY == 0:
            parents = _resample(log_weights, offsets[:, step], particles)
            sequence, log_weights = sequence[parents], torch.zeros_like(log_weights)
            for layer in cache:
                for stored in (layer.keys, layer.values):
                    stored[:, :, first : layer.length] = stored[parents, :, first : layer.length]
        x = prior.semantic_emb(sequence[:, step, None])
    return prior._to_tokens(sequence[_resample(log_weights, offsets[:, -1], 1)])


def _resample(log_weights: Tensor, offsets: Tensor, count: int) -> Tensor:
    """Draw `count` of each image's particles by their weights [B, P], as indices [B · count] into all B · P.

    The draws are evenly spaced from the `offsets` [B] in [0, 1), so equal weights keep every particle.
    """
    batch, particles = log_weights.shape
    places = (torch.arange(count, device=offsets.device) + offsets[:, None]) / count
    chosen = torch.searchsorted(log_weights.softmax(1).cumsum(1), places).clamp(max=particles - 1)
    return (chosen + particles * torch.arange(batch, device=offsets.device)[:, None]).flatten()
