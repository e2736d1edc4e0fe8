"""tokenizer-train beside its peers."""

from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from typing import Any

import numpy as np
import torch

import tokenizer_train as tt
from tools.bench.harness import Row, peak_megabytes, race, use_peer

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
    peer = f"a Python trie, timed on {TRIE_ROWS} rows and scaled"
    return [
        {"case": "every row has a twin" if twins else "random rows", "peer": peer}
        | race(_entropy(twins), partial(_trie, _tokens(twins)[:TRIE_ROWS].tolist()), scale=ROWS / TRIE_ROWS)
        | {"target": 100, "ours, MB": peak_megabytes(partial(_entropy, twins))}
        for twins in (False, True)
    ]


def _quantizer(ours: bool) -> Callable[[], object]:
    torch.manual_seed(0)
    x = torch.randn(8, LENGTH, 768, requires_grad=True)
    if ours:
        model: Any = tt.Quantizer(768, CODE_DIM, CODES)
    else:
        use_peer(
            "vector-quantize", "vector-quantize-pytorch==1.34.*", "einx", "loguru", "frozendict", "torch-einops-utils"
        )
        from vector_quantize_pytorch import VectorQuantize

        model = VectorQuantize(768, CODES, CODE_DIM, use_cosine_sim=True, rotation_trick=False)

    def work() -> None:
        found = model(x)
        (found[0].square().mean() + (found.loss if ours else found[2].sum())).backward()

    return work


def quantizer() -> list[Row]:
    times = race(_quantizer(ours=True), _quantizer(ours=False), repeats=9)
    memory = {f"{side}, MB": peak_megabytes(partial(_quantizer, side == "ours")) for side in ("ours", "peer")}
    return [{"peer": f"vector-quantize-pytorch {version('vector-quantize-pytorch')}", **times, "target": 8, **memory}]


def guided_sampling() -> list[Row]:
    from transformers import LlamaConfig, LlamaForCausalLM

    batch, scale = 16, 3.0
    config = tt.PriorConfig(layers=4, dim=128, heads=2, condition="constant")
    prior = tt.Prior(config, tt.TokenLayout(LENGTH, CODES, 16, 1024), num_classes=1000).eval()
    sizes: dict[str, Any] = {"hidden_size": config.dim, "intermediate_size": config.hidden_dim}
    sizes |= {"num_hidden_layers": config.layers, "num_attention_heads": config.heads, "vocab_size": prior.vocabulary}
    llama: Any = LlamaForCausalLM(LlamaConfig(**sizes, bos_token_id=None, eos_token_id=None)).eval()
    labels = torch.arange(batch)

    def theirs() -> None:
        prompts = {"input_ids": labels[:, None], "negative_prompt_ids": torch.full((batch, 1), 1000)}
        tokens = llama.generate(**prompts, guidance_scale=scale, do_sample=True, top_k=0, max_new_tokens=prior.steps)
        assert tokens.shape == (batch, 1 + prior.steps)

    times = race(lambda: prior.sample(labels, guidance=tt.Guidance(scale)), theirs)
    return [{"peer": f"transformers {version('transformers')} generate", **times, "target": 2}]
