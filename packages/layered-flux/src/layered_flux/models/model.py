"""The whole model: a codec, a network and, for FLUX, the text encoders."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from layered_flux.config import ModelConfig, SamplingConfig
from layered_flux.designs.boxes import FIRST_LAYER, Slots, checked_box, snap
from layered_flux.designs.design import Design
from layered_flux.designs.detail import with_detail
from layered_flux.designs.frame import Frame
from layered_flux.designs.pictures import Picture, on_grey, read_rgba, size_of, to_bytes
from layered_flux.models.codecs import Codec, slot_pixels
from layered_flux.models.inputs import Example, Inputs, Text, collate
from layered_flux.models.layout import Layout
from layered_flux.models.network import Network
from layered_flux.models.noise_schedule import Schedule
from layered_flux.models.text_encoders import PromptEncoder
from trainkeel.errors import RunError, UserError
from trainkeel.seeding import derive_seed


@dataclass(frozen=True)
class Condition:
    """Everything that stays fixed while one design is sampled."""

    layout: Layout
    inputs: Inputs


class LayeredFlux(nn.Module):
    """A diffusion model that splits a flat design into layers. Get one from `load_model` or `load_original`.

    `decompose` does the whole job, and the other methods are its steps. In those steps, latents are [L, C, h, w]
    without a batch axis, and `boxes` has an entry for each of the L slots: the whole picture, the background, and then
    the layers from the bottom. A slot whose box is None is absent. An option that is None takes its value from the
    model's config.
    """

    def __init__(
        self,
        config: ModelConfig,
        sampling: SamplingConfig,
        network: Network,
        codec: Codec,
        schedule: Schedule,
        prompts: PromptEncoder | None = None,
    ) -> None:
        super().__init__()
        self.config, self.sampling = config, sampling
        self.network, self.codec, self.schedule, self.prompts = network, codec, schedule, prompts

    @property
    def device(self) -> torch.device:
        """The device that the model computes on."""
        return self.network.backbone.layer_pe.device

    @property
    def max_layers(self) -> int:
        """The largest number of layers in one design."""
        return self.config.slots - FIRST_LAYER

    @torch.no_grad()
    def decompose(
        self,
        image: Picture,
        boxes: Sequence[Sequence[float]],
        prompt: str = "",
        *,
        names: Sequence[str] | None = None,
        seed: int = 0,
    ) -> Design:
        """Split a picture into a background and one layer for each box.

        Args:
            image: A file, a Pillow image or uint8 pixels, of any size and colour mode.
            boxes: The (x0, y0, x1, y1) of each layer in the image's pixels, from the bottom up.
            prompt: A caption. A model without text encoders only keeps it in the result.
            names: A name for each layer. The default is `Layer 1`, `Layer 2` and so on.
            seed: The seed of the noise.

        Returns:
            The design, at the size of the image.

        Raises:
            UserError: If the image cannot be read, a box is invalid, or there are too many boxes.
            RunError: If the model's output is not finite.
        """
        flat = on_grey(read_rgba(image))
        size = size_of(flat)
        boxes = [checked_box(box, size, f"box {number}") for number, box in enumerate(boxes, 1)]
        if names is not None and len(names) != len(boxes):
            raise UserError(f"there are {len(names)} names for {len(boxes)} boxes")

        frame = Frame(size, self.config.size, self.codec.grid)
        slots = [(0, 0, *frame.canvas)] * FIRST_LAYER + [frame.box(box) for box in boxes]
        condition = self.condition(frame.picture(flat), slots, prompt)
        shape = len(condition.layout.ids), self.network.backbone.shape.in_channels
        noise = torch.randn(shape, generator=torch.Generator().manual_seed(derive_seed(seed, "sample")))
        latents = self.sample(condition.layout.unpack(noise, self.codec.channels), condition)
        rgba = self.decode(latents, slots)
        if not rgba.isfinite().all():
            raise RunError("the model's output is not finite; its weights may have diverged")

        background, *canvases = (to_bytes(slot.permute(1, 2, 0).cpu().numpy()) for slot in rgba[1:])
        layers = []
        for index, (box, canvas) in enumerate(zip(boxes, canvases, strict=True)):
            layer = frame.restore(canvas, frame.reach(box), names[index] if names else f"Layer {index + 1}")
            if self.codec.exact_boxes:  # Clear whatever resampling has spread beyond the user's box.
                layer = layer.within(snap(box, size, 1)).within(layer.box)
            layers.append(layer)
        design = Design(frame.restore(background, (0, 0, *size)).pixels, tuple(layers), prompt, flat=flat)
        return with_detail(design, flat, frame.scaled) if frame.shrinks else design

    def encode(self, pixels: Tensor) -> Tensor:
        """Encode the slots of a design.

        Args:
            pixels: The slots composited on grey, [L, 3, H, W] in [-1, 1]. The pixel codec needs alpha as a fourth
                channel.

        Returns:
            The latents, [L, C, h, w].
        """
        return self.codec.encode(pixels)

    @torch.no_grad()
    def decode(self, latents: Tensor, boxes: Slots) -> Tensor:
        """Decode latents to RGBA.

        Args:
            latents: [L, C, h, w].
            boxes: The box of each slot.

        Returns:
            [L, 4, H, W] in [0, 1], transparent outside the boxes.
        """
        return self.codec.decode(latents.to(self.device), boxes)

    def condition(
        self,
        image: Picture,
        boxes: Slots,
        prompt: str = "",
        *,
        max_sequence_length: int | None = None,
        guidance: float | None = None,
        adapter_scale: float | None = None,
    ) -> Condition:
        """Encode the picture, the boxes and the prompt, for `velocity`, `loss` and `sample`.

        Args:
            image: The flat picture. It is not scaled, so its sides must be multiples of `codec.grid`.
            boxes: The box of each slot.
            prompt: The caption.
            max_sequence_length: The number of T5 tokens.
            guidance: The distilled guidance value that FLUX embeds.
            adapter_scale: The factor on the adapter's residuals.

        Returns:
            The token layout and the network's inputs.

        Raises:
            UserError: If the image's sides are off the grid, or there are too many slots.
        """
        layout, example = self._observe(on_grey(read_rgba(image)), boxes, prompt, max_sequence_length)
        guidance = self.sampling.guidance if guidance is None else guidance
        adapter_scale = self.sampling.adapter_scale if adapter_scale is None else adapter_scale
        return Condition(layout, collate([example], self.device, guidance, adapter_scale))

    def example(self, design: Design) -> Example:
        """Encode a design for training.

        Args:
            design: A design of any size. It is scaled to the model's.

        Returns:
            Its clean tokens and the network's inputs, as CPU tensors by name.

        Raises:
            UserError: If the design has more than `max_layers` layers.
        """
        design = Frame(design.size, self.config.size, self.codec.grid).design(design)
        self._check_layers(len(design.layers), f"{design.name or 'a design'} has")
        latents = self.encode(slot_pixels(design))
        slots = [(0, 0, *design.size)] * FIRST_LAYER + design.boxes
        layout, example = self._observe(design.image, slots, design.caption, None, latents[0])
        tensors = {"tokens": layout.pack(latents), "image": example["image"]}
        return example | {key: tensor.to("cpu", self.codec.cache_dtype) for key, tensor in tensors.items()}

    def velocity(self, latents: Tensor, sigma: float, condition: Condition) -> Tensor:
        """Predict the flow's velocity with the prompt, without classifier-free guidance.

        Args:
            latents: Noisy latents, [L, C, h, w].
            sigma: Their noise level, from 0 (clean) to 1 (pure noise).
            condition: The result of `condition`.

        Returns:
            The velocity, [L, C, h, w], which is zero outside the boxes.
        """
        tokens = self._tokens(latents, condition)
        velocity = self.network.velocity(tokens, tokens.new_full((1,), sigma), condition.inputs)
        return condition.layout.unpack(velocity[0], self.codec.channels)

    def loss(self, latents: Tensor, noise: Tensor, sigma: float, condition: Condition) -> Tensor:
        """Compute the training loss of one design.

        Args:
            latents: Clean latents, [L, C, h, w].
            noise: Noise of the same shape.
            sigma: The noise level, from 0 (clean) to 1 (pure noise).
            condition: The result of `condition`.

        Returns:
            A scalar: the velocity's mean squared error for FLUX, or the mean absolute error of a pixel model.
        """
        clean, noise = self._tokens(latents, condition), self._tokens(noise, condition)
        return self.network.loss(clean, noise, clean.new_full((1,), sigma), condition.inputs)[0]

    @torch.no_grad()
    def sample(
        self, noise: Tensor, condition: Condition, *, steps: int | None = None, true_cfg: float | None = None
    ) -> Tensor:
        """Sample latents from noise with Euler steps.

        Args:
            noise: Standard normal noise, [L, C, h, w].
            condition: The result of `condition`.
            steps: The number of steps.
            true_cfg: The weight of classifier-free guidance. At 1, the pass with the empty prompt is skipped.

        Returns:
            The latents, [L, C, h, w], which are zero outside the boxes.

        Raises:
            UserError: If `steps` is less than 1.
        """
        weight = self.sampling.true_cfg if true_cfg is None else true_cfg
        tokens, inputs = self._tokens(noise, condition), condition.inputs
        empty = self._without_prompt(inputs) if weight != 1 else None
        sigmas = self.schedule.sigmas(tokens.shape[1], self.sampling.steps if steps is None else steps)
        for current, following in pairwise(sigmas):
            sigma = tokens.new_full((1,), current)
            # The adapter runs once, with the prompt, for both passes.
            residuals = self.network.residuals(tokens, sigma, inputs)
            velocity = self.network.velocity(tokens, sigma, inputs, residuals)
            if empty is not None:
                velocity = torch.lerp(self.network.velocity(tokens, sigma, empty, residuals), velocity, weight)
            tokens = tokens + (following - current) * velocity
        return condition.layout.unpack(tokens[0], self.codec.channels)

    def _without_prompt(self, inputs: Inputs) -> Inputs | None:
        """Return the inputs with the empty prompt, or None if there is no prompt to leave out."""
        if self.prompts is None or inputs.text is None:
            return None
        empty = Text(*(x[None].to(self.device) for x in self.prompts("", inputs.text.tokens.shape[1])))
        return None if all(map(torch.equal, empty, inputs.text)) else replace(inputs, text=empty)

    def _tokens(self, latents: Tensor, condition: Condition) -> Tensor:
        return condition.layout.pack(latents)[None].to(self.device, torch.float32)

    def _observe(
        self, image: np.ndarray, boxes: Slots, prompt: str, length: int | None, latent: Tensor | None = None
    ) -> tuple[Layout, Example]:
        """Return the token layout, and an `Example` that lacks only the clean tokens."""
        self._check_layers(len(boxes) - FIRST_LAYER, "there are")
        size = size_of(image)
        layout = Layout(boxes if self.codec.has_whole else [None, *boxes[1:]], size, self.codec.grid)
        layers = [snap(box, size, 1) for box in boxes[FIRST_LAYER:] if box is not None]
        example = {"ids": layout.ids, "boxes": layout.boxes, "places": layout.places}
        example["image"] = self.codec.observe(image, layers, latent).cpu()
        if self.prompts is not None:
            example["text"], example["pooled"] = self.prompts(prompt, length or self.config.text_length)
        return layout, example

    def _check_layers(self, count: int, subject: str) -> None:
        if count > self.max_layers:
            raise UserError(f"{subject} {count} layers, but model.slots={self.config.slots} holds {self.max_layers}")
