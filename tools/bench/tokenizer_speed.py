"""tokenizer-train beside its peers."""

from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from typing import Any

import numpy as np
import torch

import tokenizer_train as tt
from tools.bench.harness import Row, device, race, use_peer

ROWS, LENGTH, CODES, CODE_DIM = 50_000, 256, 16_384, 14
TRIE_ROWS = 500


def _tokens(twins: bool) -> np.ndarray:
    tokens = np.random.default_rng(0).integers(CODES, size=(ROWS, LENGTH), dtype=np.uint16)
    return tokens[np.arange(ROWS) // 2] if twins else tokens


def _entropy(twins: bool) -> Callable[[], object]:
    return partial(tt.conditional_entropy, _tokens(twins))


def _trie(rows: list[list[int]]) -> object:
    root = tt.TrieNode()
    for row in rows:
        tt.trie_insert(root, row, LENGTH)
    return tt.trie_conditional_entropy_all_positions(root, LENGTH, 2.0)


def prefix_entropy() -> list[Row]:
    rows: list[Row] = []
    for twins, case in ((False, "prefix entropy, random rows"), (True, "prefix entropy, twin rows")):
        times = race(_entropy(twins), partial(_trie, _tokens(twins)[:TRIE_ROWS].tolist()), scale=ROWS / TRIE_ROWS)
        rows.append({"case": case, "peer": "a Python trie", **times, "peer, MB": None, "target": 100})
    if most := max(row["ours, MB"] or 0 for row in rows):
        memory = {"ours, MB": most, "ratio": 500 / most, "target": 1}
        rows.append({"case": "prefix entropy, memory", "peer": "a budget of 500 MB", **memory})
    return rows


def _quantizer(ours: bool) -> Callable[[], object]:
    torch.manual_seed(0)
    x = torch.randn(8, LENGTH, 768, device=device(), requires_grad=True)
    if ours:
        model: Any = tt.Quantizer(768, CODE_DIM, CODES)
    else:
        use_peer(
            "vector-quantize", "vector-quantize-pytorch==1.34.*", "einx", "loguru", "frozendict", "torch-einops-utils"
        )
        from vector_quantize_pytorch import VectorQuantize

        model = VectorQuantize(768, CODES, CODE_DIM, use_cosine_sim=True, rotation_trick=False)
    model.to(device())

    def work() -> None:
        found = model(x)
        (found[0].square().mean() + (found.loss if ours else found[2].sum())).backward()

    return work


def quantizer() -> list[Row]:
    times = race(_quantizer(ours=True), _quantizer(ours=False), repeats=9)
    peer = f"vector-quantize-pytorch {version('vector-quantize-pytorch')}"
    rows = [{"case": "quantizer", "peer": peer, **times, "target": 8}]
    if times["ours, MB"]:
        ratio = times["peer, MB"] / times["ours, MB"]
        rows.append({"case": "quantizer, memory", "peer": peer, "ratio": ratio, "target": 1})
    return rows


def guided_sampling() -> list[Row]:
    from transformers import LlamaConfig, LlamaForCausalLM

    batch, scale = 16, 3.0
    config = tt.PriorConfig(layers=4, dim=128, heads=2, condition="constant")
    prior = tt.Prior(config, tt.TokenLayout(LENGTH, CODES, 16, 1024), num_classes=1000).eval().to(device())
    sizes: dict[str, Any] = {"hidden_size": config.dim, "intermediate_size": config.hidden_dim}
    sizes |= {"num_hidden_layers": config.layers, "num_attention_heads": config.heads, "vocab_size": prior.vocabulary}
    llama: Any = LlamaForCausalLM(LlamaConfig(**sizes, bos_token_id=None, eos_token_id=None)).eval()
    llama.to(device())
    labels = torch.arange(batch, device=device())

    def theirs() -> None:
        prompts = {"input_ids": labels[:, None], "negative_prompt_ids": torch.full((batch, 1), 1000, device=device())}
        tokens = llama.generate(**prompts, guidance_scale=scale, do_sample=True, top_k=0, max_new_tokens=prior.steps)
        assert tokens.shape == (batch, 1 + prior.steps)

    times = race(lambda: prior.sample(labels, guidance=tt.Guidance(scale)), theirs)
    return [{"case": "guided sampling", "peer": f"transformers {version('transformers')}", **times, "target": 2}]
