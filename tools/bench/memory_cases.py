"""The packages' trainers at a preset's size, without their data, evaluation and pretrained weights."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
from diffusers.models.autoencoders.autoencoder_kl import AutoencoderKL
from gymnasium import spaces
from torch import Tensor, nn

import layered_flux.config
import lsgm_utils.config
import rl_tools
import tokenizer_train.config
from layered_flux.models import trunk
from layered_flux.models.adapter import Adapter
from layered_flux.models.backbone import Backbone
from layered_flux.models.codecs import VaeCodec
from layered_flux.models.inputs import Inputs, Text
from layered_flux.models.network import Network
from layered_flux.models.transparent_decoder import TransparentDecoder
from layered_flux.models.tuning import TrainableLoras
from layered_flux.training.updater import Updater
from lsgm_utils.models.building import build_vae
from lsgm_utils.training import prior_stage as score_stage
from lsgm_utils.training import stage as lsgm_stage
from lsgm_utils.training import vae_stage
from lsgm_utils.training.origin import Origin
from rl_tools.suites._base import image_space, vector_space
from rl_tools.training.replay import Replay, replay_columns
from tokenizer_train.models.tokenizer import Tokenizer
from tokenizer_train.training import prior_stage, tokenizer_stage
from tokenizer_train.training.perceptual import PerceptualLoss
from tools.bench.memory_count import Case
from trainkeel.config.run_keys import RunConfig
from trainkeel.torch import Runtime

Keys = Mapping[str, Any]
GPUS = 8
IMAGENET = tuple(map(str, range(1000)))
# The actions of each preset's default task, since the suites need not be installed.
DISCRETE = {"atari100k": 18, "crafter": 17, "memory-maze": 6}
CONTINUOUS = {"dmc-state": 6, "dmc-pixels": 6, "dmc-subtle": 2, "metaworld": 4}
WALKER = {"orientations": (14,), "height": (1,), "velocity": (9,)}


def _runtime(run: RunConfig) -> Runtime:
    return Runtime(RunConfig(device="cpu", precision="bf16" if run.precision == "auto" else run.precision))


@contextmanager
def _without_files(module: ModuleType) -> Iterator[None]:
    names = {"Monitor", "describe", "data_identity", "fingerprint", "workers_for"} & vars(module).keys()
    with (
        mock.patch.dict(vars(module), {name: mock.MagicMock() for name in names}),
        mock.patch("trainkeel.torch.trainer.Batches"),
    ):
        yield


def _images(config: Any) -> Any:
    shape = config.data.channels, config.data.image_size, config.data.image_size
    return SimpleNamespace(config=config.data, classes=IMAGENET, train=SimpleNamespace(shape=shape), validation=None)


def _modules(stage: Any) -> list[nn.Module]:
    return [x for x in (*stage.state.values(), *vars(stage).values()) if isinstance(x, nn.Module)]


def tokenizer(preset: str) -> Case:
    config = tokenizer_train.config.train_config(preset)
    data, untrained = _images(config), partial(PerceptualLoss, pretrained=False)
    with (
        _without_files(tokenizer_stage),
        mock.patch.object(tokenizer_stage, "PerceptualLoss", untrained),
        mock.patch("tokenizer_train.training.perceptual.read_torch", return_value={}),  # LPIPS's linear layers.
    ):
        stage = tokenizer_stage.TokenizerStage(config, data, _runtime(config.run))

    def passes(count: int) -> None:
        images, labels = torch.zeros(count, *data.train.shape), torch.zeros(count, dtype=torch.int64)
        carried: dict[str, Tensor] = {}
        for step in range(1, sum(stage.plan.phases[0].internal_steps) + 1):
            stage._gradients(stage.plan.at(step)[1], step, images, labels, carried)

    return Case(_modules(stage), list(stage.updaters.values()), passes, config.batch_size, config.accumulation)


def token_prior(preset: str, first: Keys | None = None, second: Keys | None = None) -> Case:
    before = tokenizer_train.config.train_config(preset, overrides=first or {})
    config = tokenizer_train.config.prior_config(preset, overrides=second or {})
    frozen = Tokenizer(before.model, _images(before).train.shape, len(IMAGENET))

    def open_images(stage: Any, *_: Any) -> None:
        stage.classes = IMAGENET

    with _without_files(prior_stage), mock.patch.object(prior_stage.PriorStage, "_open_images", open_images):
        stage: Any = prior_stage.PriorStage(config, mock.Mock(tokenizer=lambda: frozen), _runtime(config.run))

    def passes(count: int) -> None:
        tokens = torch.zeros(count, frozen.layout.length, dtype=torch.int64)
        stage.batches = SimpleNamespace(at=lambda _: {"tokens": tokens, "labels": tokens[:, 0]})
        stage.micro_batch_size, stage.update = count, lambda *_: {}
        stage.step(1)

    sharded = [*stage.prior.parameters(), *stage.updater.best.parameters()]
    return Case(_modules(stage), [stage.updater], passes, config.batch_size, config.accumulation, sharded)


def vae(preset: str, keys: Keys | None = None) -> Case:
    config = lsgm_utils.config.train_config(preset, overrides=keys or {})
    with (
        _without_files(vae_stage),
        _without_files(lsgm_stage),
        mock.patch.object(vae_stage, "_resolved", return_value=config.model),
    ):
        return _lsgm(vae_stage.VAEStage(config, _images(config), _runtime(config.run)))


def score_prior(preset: str) -> Case:
    before, config = lsgm_utils.config.train_config(preset), lsgm_utils.config.prior_config(preset)
    images = _images(before).train
    origin = Origin(config, build_vae(before.model, images.shape), images, images, {})
    with _without_files(score_stage):
        stage = score_stage.PriorStage(origin, _runtime(config.run))
    stage.cached = False
    return _lsgm(stage)


def _lsgm(stage: Any) -> Case:
    def passes(count: int) -> None:
        shapes = {"images": stage.vae.shape} | stage.normal | stage.uniform
        stage.backward({name: torch.rand(count, *shape) for name, shape in shapes.items()}, 1)

    return Case(_modules(stage), stage.updaters, passes, stage.config.batch_size, stage.config.accumulation)


def flux(preset: str, canvases: int) -> Case:
    """Build the case of designs whose boxes cover the canvas `canvases` times. The preset's batch is per GPU."""
    config, shape = layered_flux.config.train_config(preset), trunk.FluxShape(guidance_embeds=True)
    stock: Any = AutoencoderKL
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    autoencoder = stock(**blocks, block_out_channels=(128, 256, 512, 512), layers_per_block=2, latent_channels=16)
    codec = VaeCodec(autoencoder, TransparentDecoder())
    backbone = Backbone(shape, config.model.slots)
    adapter = Adapter(trunk.FluxShape(num_layers=6, num_single_layers=0, guidance_embeds=True), shape)
    network = Network(backbone, adapter).train()
    TrainableLoras(network, config.lora)
    for module in (*network.modules(), *codec.requires_grad_(False).modules()):
        for name, p in list(module.named_parameters(recurse=False)):
            if not p.requires_grad:
                setattr(module, name, nn.Parameter(p.bfloat16(), False))
    backbone.gradient_checkpointing = adapter.gradient_checkpointing = config.gradient_checkpointing
    updater = Updater("network", network, config.optimizer, config.run.steps)
    length = (2 + canvases) * (config.model.size // codec.grid) ** 2  # The whole picture and the background come first.

    def passes(count: int) -> None:
        tokens, ids = torch.zeros(count, length, shape.in_channels), torch.zeros(count, length, 3, dtype=torch.int64)
        words = torch.zeros(count, config.model.text_length, shape.joint_attention_dim)
        text = Text(words, torch.zeros(count, shape.pooled_projection_dim))
        image = torch.zeros(count, length, adapter.controlnet_x_embedder.in_features)
        inputs = Inputs(ids, torch.zeros(count, 0, 4), image, None, text, 1.0, 1.0)
        counted = torch.utils.checkpoint.checkpoint  # The trunk has imported the one that does not count.
        with _runtime(config.run).autocast(), mock.patch.object(trunk, "checkpoint", counted):
            loss = network.loss(tokens, tokens, torch.ones(count), inputs).mean()
        updater.backward(loss)

    frozen = [p for p in network.parameters() if not p.requires_grad]
    return Case([network, codec], [updater], passes, GPUS * config.batch_size, config.accumulation, frozen)


def agent(preset: str) -> Case:
    config = rl_tools.train_config(preset)
    observations = vector_space(dict(WALKER)) if preset == "dmc-state" else image_space(64)
    actions: Any = spaces.Discrete(DISCRETE[preset]) if preset in DISCRETE else spaces.Box(-1, 1, (CONTINUOUS[preset],))
    model = rl_tools.Agent(config, observations, actions, config.env.image_size)
    learner, columns = rl_tools.Learner(model, _runtime(config.run)), replay_columns(model)

    def passes(count: int) -> None:
        batch = {
            name: torch.zeros(count, config.replay.length, *shape, dtype=getattr(torch, np.dtype(dtype).name))
            for name, (shape, dtype) in columns.items()
        }
        with learner.runtime.autocast(cache=False):
            loss = model(batch).losses["total"]
        loss.backward()

    updater = SimpleNamespace(parameters=learner.optimizer.weights, optimizers={"laprop": learner.optimizer}, ema=None)
    replay = Replay(columns, config.env.instances, config.replay.capacity)
    notes = {"full replay on the host, GB": replay.bytes_when_full / 1e9}
    return Case([model], [updater], passes, config.batch_size, notes=notes)
