"""Networks with much arithmetic between their convolutions: gates, modulation, recurrence, dropout and penalties."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


class _Formula(nn.Module):
    """`body(self, x)` as a forward, with layers and parameters for it to use."""

    def __init__(self, body: Callable[[Any, Tensor], Tensor], **parts: nn.Module | Tensor) -> None:
        super().__init__()
        self.body = body
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x: Tensor) -> Tensor:
        return self.body(self, x)


def _vector(width: int, rank: int, value: float) -> nn.Parameter:
    return nn.Parameter(torch.full((width, *[1] * rank), float(value)))


def _residual(*layers: nn.Module) -> nn.Module:
    return _Formula(lambda m, x: m.branch(x) + x, branch=nn.Sequential(*layers))


def discriminator() -> nn.Module:
    """With an R1 penalty, which differentiates the input gradient."""

    def penalised(m: Any, images: Tensor) -> Tensor:
        images = images.detach().requires_grad_()
        logits = m.layers(images).mean((1, 2, 3))
        gradient = torch.autograd.grad(logits.sum(), images, create_graph=True)[0]
        return F.softplus(-logits) + 5 * gradient.square().sum((1, 2, 3))

    layers: list[nn.Module] = [nn.Conv2d(3, 48, 1)]
    for narrow, wide in itertools.pairwise([48, 96, 192, 256]):
        layers += [nn.Conv2d(narrow, narrow, 3, padding=1), nn.LeakyReLU(0.2)]
        layers += [nn.Conv2d(narrow, wide, 3, 2, 1), nn.LeakyReLU(0.2)]
    return _Formula(penalised, layers=nn.Sequential(*layers, nn.Conv2d(256, 1, 3)))


def audio_decoder() -> nn.Module:
    """With periodic activations."""

    def periodic(width: int) -> nn.Module:
        return _Formula(
            lambda m, x: x + (x * m.frequency.exp()).sin().square() * (-m.damping).exp(),
            frequency=_vector(width, 1, 0),
            damping=_vector(width, 1, 0),
        )

    layers: list[nn.Module] = [nn.Conv1d(64, 192, 5, padding=2)]
    for wide, narrow in itertools.pairwise([192, 96, 48, 24]):
        layers.append(nn.ConvTranspose1d(wide, narrow, 8, 4, 2))
        for dilation in (1, 3, 5):
            first, second = (nn.Conv1d(narrow, narrow, 3, padding=d, dilation=d) for d in (dilation, 1))
            layers.append(_residual(periodic(narrow), first, periodic(narrow), second))
    return nn.Sequential(*layers, nn.Conv1d(24, 1, 5), nn.Tanh())


def gated_signal() -> nn.Module:
    def block(m: Any, x: Tensor) -> Tensor:
        content, gate = m.dilated(x).split(x.shape[1], 1)
        mixed: Tensor = m.mix(content.tanh() * gate.sigmoid())
        return (x + mixed) * 0.7

    blocks = [
        _Formula(block, dilated=nn.Conv1d(48, 96, 3, padding=d, dilation=d), mix=nn.Conv1d(48, 48, 1))
        for d in (1, 2, 4, 8, 16, 32, 64, 128)
    ]
    return nn.Sequential(nn.Conv1d(1, 48, 1), *blocks, nn.Conv1d(48, 2, 1))


def deblurrer() -> nn.Module:
    """With a norm over the channels that is written out, and attention to channels."""

    def block(m: Any, x: Tensor) -> Tensor:
        y = x * (x.square().mean(1, keepdim=True) + 1e-5).rsqrt() * m.gain
        left, right = m.spatial(m.widen(y)).chunk(2, 1)
        y = F.gelu(left) * right
        mixed: Tensor = m.narrow(y * m.attention(y.mean((2, 3), keepdim=True)))
        return x + mixed

    def layers() -> dict[str, Any]:
        spatial = nn.Conv2d(96, 96, 3, padding=1, groups=96)
        mixers = dict(widen=nn.Conv2d(48, 96, 1), attention=nn.Conv2d(48, 48, 1), narrow=nn.Conv2d(48, 48, 1))
        return dict(mixers, spatial=spatial, gain=_vector(48, 2, 1))

    return nn.Sequential(nn.Conv2d(3, 48, 3, padding=1), *(_Formula(block, **layers()) for _ in range(5)))


def diffusion() -> nn.Module:
    """Each sample scales and shifts its own channels."""

    def block(m: Any, x: Tensor) -> Tensor:
        gain, offset = m.condition(x.mean((2, 3))).view(len(x), 2, -1, 1, 1).unbind(1)
        y = F.silu(m.norm(m.first(F.silu(x))) * (gain + 1) + offset)
        branch: Tensor = m.second(F.dropout(y, 0.1))
        return x + branch

    def layers() -> dict[str, Any]:
        first, second = (nn.Conv2d(96, 96, 3, padding=1) for _ in range(2))
        return dict(first=first, second=second, norm=nn.GroupNorm(16, 96), condition=nn.Linear(96, 192))

    return nn.Sequential(nn.Conv2d(4, 96, 3, padding=1), *(_Formula(block, **layers()) for _ in range(4)))


def conformer() -> nn.Module:
    """Transformer layers over a convolution's features."""
    front = nn.Sequential(nn.Conv1d(80, 256, 5, 2), nn.SiLU(), nn.Conv1d(256, 256, 5, 2), nn.SiLU())
    encoder = nn.Sequential(*(nn.TransformerEncoderLayer(256, 4, 512, batch_first=True) for _ in range(3)))
    return _Formula(lambda m, x: m.encoder(m.front(x).mT), front=front, encoder=encoder)


def conv_gru() -> nn.Module:
    def unrolled(m: Any, clip: Tensor) -> Tensor:
        state = clip.new_zeros(clip.shape[0], 48, *clip.shape[2:])
        for frame in clip.split(2, 1):
            reset, update = m.gates(torch.cat([state, frame], 1)).sigmoid().chunk(2, 1)
            state = (1 - update) * state + update * m.candidate(torch.cat([reset * state, frame], 1)).tanh()
        return state

    return _Formula(unrolled, gates=nn.Conv2d(50, 96, 3, padding=1), candidate=nn.Conv2d(50, 48, 3, padding=1))


def checkpointed() -> nn.Module:
    """A backbone with frozen norms, whose blocks are computed again in the backward pass."""

    def frozen(inputs: int, width: int, kernel: int) -> nn.Module:
        scale, shift = (_vector(width, 2, value).requires_grad_(False) for value in (0.9, 0.1))
        conv = nn.Conv2d(inputs, width, kernel, padding="same", bias=False)
        return _Formula(lambda m, x: m.conv(x) * m.scale + m.shift, conv=conv, scale=scale, shift=shift)

    def block() -> nn.Module:
        inner = nn.Sequential(_residual(frozen(96, 96, 3), nn.ReLU(), frozen(96, 96, 3)), nn.ReLU())
        return _Formula(lambda m, x: checkpoint(m.inner, x, use_reentrant=False), inner=inner)

    return nn.Sequential(nn.Conv2d(3, 96, 4, 4), *(block() for _ in range(4)))


def tiramisu() -> nn.Module:
    """Each layer normalises all the features before it."""

    def layer(width: int) -> nn.Module:
        grow = nn.Sequential(nn.BatchNorm2d(width), nn.ReLU(), nn.Conv2d(width, 24, 3, padding=1), nn.Dropout(0.1))
        return _Formula(lambda m, x: torch.cat([x, m.grow(x)], 1), grow=grow)

    return nn.Sequential(nn.Conv2d(3, 48, 3), *map(layer, range(48, 216, 24)), nn.Conv2d(216, 12, 1))


BLOCKS = {
    "discriminator": (8, 3, 64, 64),
    "audio_decoder": (8, 64, 100),
    "gated_signal": (8, 1, 4000),
    "deblurrer": (4, 3, 112, 112),
    "diffusion": (16, 4, 32, 32),
    "conformer": (8, 80, 600),
    "conv_gru": (8, 12, 40, 40),
    "checkpointed": (4, 3, 256, 320),
    "tiramisu": (4, 3, 82, 82),
}
