from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from diffusers import FluxPipeline, FluxTransformer2DModel

import layered_flux as lf
from layered_flux.data.batches import noisy_batch
from layered_flux.models.adapter import Adapter
from layered_flux.models.backbone import Backbone
from layered_flux.models.codecs import PixelCodec, slot_pixels
from layered_flux.models.layout import Layout
from layered_flux.models.network import pixel_network
from layered_flux.models.pretrained import load_backbone
from layered_flux.models.trunk import FluxShape
from layered_flux.stored import new_model
from tests.layered_flux.conftest import MODEL

CPU = torch.device("cpu")


def slots(design):
    return [(0, 0, *design.size)] * 2 + design.boxes


def count(model):
    return sum(p.numel() for p in model.parameters())


def test_tokens_are_packed_as_in_flux():
    latents, layout = torch.randn(1, 16, 4, 6), Layout([(0, 0, 48, 32)], (48, 32), 16)
    assert torch.equal(layout.pack(latents), FluxPipeline._pack_latents(latents, 1, 16, 4, 6)[0])
    assert torch.equal(layout.unpack(layout.pack(latents), 16), latents)


def test_the_backbone_is_the_installed_diffusers_flux(original, designs):
    """With residuals for both kinds of block, which the recording lacks."""
    ours = load_backbone(MODEL / "base/transformer", 8, [], CPU, torch.float32)
    theirs = FluxTransformer2DModel.from_pretrained(MODEL / "base/transformer")
    ours.layer_pe.data.zero_()
    inputs = original.condition(designs[0].image, slots(designs[0]), "a poster", max_sequence_length=6).inputs
    tokens, sigma = torch.randn(1, inputs.ids.shape[1], 64), torch.tensor([0.4])
    adapter = Adapter(replace(ours.shape, num_layers=3, num_single_layers=1), ours.shape)
    for linear in (*adapter.controlnet_blocks, *adapter.controlnet_single_blocks):
        torch.nn.init.normal_(linear.weight, std=0.1)
    residuals = adapter(tokens, sigma, inputs, ours.slot_embedding(inputs))
    added = {
        "controlnet_block_samples": [residuals[0], residuals[2], 9],
        "controlnet_single_block_samples": [residuals[4]],
    }
    want = theirs(tokens, *inputs.text, sigma, inputs.ids[0], torch.zeros(6, 3), torch.tensor([4.0]), **added).sample
    torch.testing.assert_close(ours(tokens, sigma, inputs, residuals)[0], want, atol=1e-4, rtol=1e-4)


def test_the_published_sizes():
    with torch.device("meta"):
        shape = FluxShape(guidance_embeds=True)
        backbone, adapter = Backbone(shape, 52), Adapter(replace(shape, num_layers=6, num_single_layers=0), shape)
    assert count(backbone) == 11_901_408_320 + 52 * 3072  # FLUX.1-dev, and layer_pe.
    assert len(adapter.blocks) == 5 and round(count(adapter.blocks[0]) / 1e9, 2) == 0.34
    assert adapter.is_unbuilt("transformer_blocks.5.ff.net.2.bias")
    assert not adapter.is_unbuilt("transformer_blocks.6.ff.bias")


@pytest.mark.parametrize(("prompt", "weight", "passes"), [("a poster", 3.5, 2), ("a poster", 1, 1), ("", 3.5, 1)])
def test_sampling_does_no_needless_passes(original, designs, prompt, weight, passes):
    calls, parts = Counter(), dict(original.network.named_children()) | {"vae": original.codec.vae.encoder}
    hooks = [part.register_forward_hook(lambda *_, name=name: calls.update([name])) for name, part in parts.items()]
    condition = original.condition(designs[0].image, boxes := slots(designs[0]), prompt, max_sequence_length=6)
    original.decode(original.sample(torch.randn(len(boxes), 16, 6, 6), condition, steps=3, true_cfg=weight), boxes)
    for hook in hooks:
        hook.remove()
    assert calls == {"vae": 1, "adapter": 3, "backbone": 3 * passes}


def test_the_pixel_codec_keeps_every_layer(designs):
    codec, design = PixelCodec(4), designs[1]
    rgba = codec.decode(codec.encode(slot_pixels(design)), slots(design)).permute(0, 2, 3, 1).numpy() * 255
    true = np.stack([design.background, *(layer.on_canvas(design.size) for layer in design.layers)])
    np.testing.assert_allclose(rgba[1:, ..., 3], true[..., 3], atol=1e-3)
    assert (np.abs(rgba[1:] - true)[..., :3] * true[..., 3:] / 255).max() <= 0.501


@pytest.mark.parametrize("preset", ["tiny", "tiny-lora"])
def test_padding_changes_no_loss(preset, designs):
    config = lf.train_config(preset)
    model = new_model(config, CPU, torch.float32)
    examples, seeds = [model.example(designs[index]) for index in range(4)], np.arange(4)
    batch = noisy_batch(examples, seeds, config, model)
    alone = [model.network.loss(*noisy_batch([x], seeds[i : i + 1], config, model)) for i, x in enumerate(examples)]
    assert batch.inputs.real is not None
    torch.testing.assert_close(model.network.loss(*batch), torch.cat(alone))


def test_a_step_stays_on_its_device(designs):
    config = lf.train_config("tiny")
    model = new_model(config, CPU, torch.float32)
    examples = [model.example(designs[index]) for index in range(2)]
    model.network = pixel_network(config.model).to("meta")
    loss = model.network.loss(*noisy_batch(examples, np.arange(2), config, model))
    loss.sum().backward()
    assert loss.is_meta and all(p.grad.is_meta for p in model.network.parameters())
