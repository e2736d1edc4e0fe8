"""NVAE (Vahdat and Kautz, 2020) as LSGM uses it. Every group's prior is N(0, 1) until a score prior replaces it."""

from collections.abc import Callable, Sequence
from itertools import islice

import torch
from torch import Tensor, nn

from lsgm_utils.models.cell_recipes import get_arch_cells, get_stride_for_cell_type, groups_per_scale
from lsgm_utils.models.cells import Cell, Combiner, named, operation
from lsgm_utils.models.config import VAEConfig
from lsgm_utils.models.convolution import NormalisedConv
from lsgm_utils.models.flows import flow
from lsgm_utils.models.vae import VAE, Noise, Pass, Posterior, draw
from lsgm_utils.probability.distributions import Distribution
from lsgm_utils.probability.tensors import Shape
from trainkeel.errors import UserError
from trainkeel.torch.kernels import use_fast_path


class NVAE(VAE):
    """A hierarchical VAE with a bottom-up tower of cells, and a top-down tower that encoder and decoder share.

    Attribute names are the original's checkpoint keys. A "level" counts how often the image has been halved.
    """

    def __init__(self, config: VAEConfig, shape: Shape) -> None:
        super().__init__(config, shape)
        # With channels last, a training step of the `cpu-nvae` preset takes 10 to 15% less time on a CPU.
        self._memory_format = torch.channels_last if use_fast_path() else torch.contiguous_format
        sizes = config.nvae
        channels, height, width = self.input_shape
        top, bottom, z = sizes.halvings, sizes.num_preprocess_blocks, sizes.num_latent_per_group
        if height % 2**top or width % 2**top:
            raise UserError(
                f"model.nvae halves the image {top} times, and {2**top} does not divide {height}×{width};"
                " change data.image_size or model.padding"
            )
        enc = [sizes.num_channels_enc * mult for mult in sizes.channel_mult]  # The width at each level.
        dec = [sizes.num_channels_dec * mult for mult in sizes.channel_mult]
        recipes = get_arch_cells(sizes.arch_instance, sizes.use_se)
        self.groups_per_scale = groups_per_scale(sizes.num_latent_scales, sizes.num_groups_per_scale)
        # This is the level of each latent group, coarsest first.
        levels = [level for level in range(top, bottom - 1, -1) for _ in range(sizes.num_groups_per_scale)]
        self.latent_shapes = [(z, height >> level, width >> level) for level in levels]

        def cells(kind: str, level: int, count: int = 1) -> list[nn.Module]:
            stride = get_stride_for_cell_type(kind)
            widths = enc if kind.endswith(("pre", "enc")) else dec
            after = level + {1: 0, 2: 1, -1: -1}[stride]
            return [Cell(widths[level], widths[after], stride, recipes[kind]) for _ in range(count)]

        self.prior_ftr0 = nn.Parameter(torch.rand(dec[top], height >> top, width >> top))
        self.stem = NormalisedConv(channels, enc[0], 3)
        self.pre_process, self.post_process = nn.Sequential(), nn.Sequential()
        for level in range(bottom):
            self.pre_process.extend(cells("normal_pre", level, sizes.num_preprocess_cells - 1))
            self.pre_process.extend(cells("down_pre", level))
        for level in range(bottom, 0, -1):
            self.post_process.extend(cells("up_post", level))
            self.post_process.extend(cells("normal_post", level - 1, sizes.num_postprocess_cells - 1))

        self.enc_tower, self.progressive_input_cells, self.dec_tower = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        self._halving: list[int] = []  # The indices of the encoder's cells that halve the image.
        for group, level in reversed(list(enumerate(levels))):
            self.enc_tower.extend(cells("normal_enc", level, sizes.num_cell_per_cond_enc))
            if group:
                self.enc_tower.append(Combiner(dec[level], enc[level]))
            if group and levels[group - 1] != level:
                self._halving.append(len(self.enc_tower))
                self.enc_tower.extend(cells("down_enc", level))
                if sizes.progressive_input_vae == "input_skip":
                    skip = operation("res_bnswish", enc[level], enc[level + 1], 2)
                    self.progressive_input_cells.append(named(conv=skip))
        for group, level in enumerate(levels):
            if group and levels[group - 1] != level:
                self.dec_tower.extend(cells("up_dec", level + 1))
            self.dec_tower.append(Combiner(dec[level] + z, dec[level]))
            self.dec_tower.extend(cells("normal_dec", level, sizes.num_cell_per_cond_dec))

        heads = (NormalisedConv(enc[level], 2 * z, 3, gain=0.3) for level in levels)
        self.enc_sampler = nn.ModuleList(nn.Sequential(nn.ELU(), head) for head in heads)
        self.nf_cells = nn.ModuleList(flow(z) for _ in range(len(levels) * sizes.num_nf))
        self.eps_conv = nn.ModuleList(NormalisedConv(z, z, 3) for _ in levels)
        self.image_conditional = nn.Sequential(nn.ELU(), NormalisedConv(dec[0], self.outputs, 3))

    @property
    def has_plain_posterior(self) -> bool:
        return self.modelled_groups == 1 and not self.nf_cells

    def bottom_up(self, x: Tensor) -> list[Tensor]:
        """Return the encoder tower's feature for each group, coarsest first."""
        s = shortcut = self.pre_process(self.stem(x).contiguous(memory_format=self._memory_format))
        features = []
        for index, cell in enumerate(self.enc_tower):
            if isinstance(cell, Combiner):
                features.append(s)
                continue
            s = cell(s)
            if self.progressive_input_cells and index in self._halving:
                shortcut = self.progressive_input_cells[self._halving.index(index)](shortcut)
                s = s + shortcut
        return [s, *reversed(features)]

    def coarsest(self, features: list[Tensor]) -> Tensor:
        parameters: Tensor = self.enc_sampler[0](features[0])
        return parameters

    def infer(self, features: list[Tensor], noise: Noise = None) -> Posterior:
        return self._infer(features, noise)[0]

    def top_down(self, features: list[Tensor], noise: Noise = None) -> Pass:
        # Inference has already run the top-down tower, so decoding need not run it again.
        posterior, s = self._infer(features, noise)
        return Pass(self._output(s), posterior.log_q, posterior.latents)

    def decode(self, latents: Sequence[Tensor]) -> Distribution:
        if len(latents) != len(self.latent_shapes):
            raise ValueError(f"expected the latents of {len(self.latent_shapes)} groups, got {len(latents)}")
        return self._output(self._descend(len(latents[0]), lambda group, _: latents[group]))

    def _infer(self, features: list[Tensor], noise: Noise) -> tuple[Posterior, Tensor]:
        """Draw each group given the coarser ones. Return the draws and the top-down tower's final state."""
        combiners = [cell for cell in self.enc_tower if isinstance(cell, Combiner)]
        posterior, flows = Posterior([], []), iter(self.nf_cells)

        def latent(group: int, s: Tensor) -> Tensor:
            feature = features[group] + combiners[-group].conv(s) if group else features[0]
            z, log_q = draw(*self.clamped(self.enc_sampler[group](feature)), None if noise is None else noise[group])
            for step in islice(flows, self.config.nvae.num_nf):
                z = step(z)
            posterior.latents.append(z)
            posterior.log_q.append(log_q)
            return z

        return posterior, self._descend(len(features[0]), latent)

    def _descend(self, count: int, latent: Callable[[int, Tensor], Tensor]) -> Tensor:
        """Run the top-down tower for `count` examples. `latent(group, state)` supplies each group's z on the way."""
        s, group = self.prior_ftr0.expand(count, -1, -1, -1), 0
        for cell in self.dec_tower:
            if isinstance(cell, Combiner):
                joined = torch.cat([s, self.eps_conv[group](latent(group, s))], 1)
                s = cell.conv(joined.contiguous(memory_format=self._memory_format))
                group += 1
            else:
                s = cell(s)
        return s

    def _output(self, s: Tensor) -> Distribution:
        return self.distribution(self.image_conditional(self.post_process(s)))
