"""A WGAN with a gradient penalty, in plain torch. The critic and the generator take turns."""

import common
import torch
from torch import nn

torch.manual_seed(0)
widths = [256, 128, 64]
ups = [[nn.ConvTranspose2d(c, c // 2, 4, 2, 1), nn.BatchNorm2d(c // 2), nn.ReLU()] for c in widths]
downs = [[nn.Conv2d(c // 2, c, 4, 2, 1), nn.InstanceNorm2d(c, affine=True), nn.LeakyReLU(0.2)] for c in widths[::-1]]
generator = nn.Sequential(
    nn.ConvTranspose2d(100, 256, 4), *(m for up in ups for m in up), nn.ConvTranspose2d(32, 3, 4, 2, 1), nn.Tanh()
)
critic = nn.Sequential(
    nn.Conv2d(3, 32, 4, 2, 1), nn.LeakyReLU(0.2), *(m for down in downs for m in down), nn.Conv2d(256, 1, 4)
)
optimizers = [torch.optim.Adam(model.parameters(), 1e-4, betas=(0.0, 0.9)) for model in (critic, generator)]
for real in common.blobs(32 * common.STEPS, 3, 64, 64).tanh().split(32):
    fake = generator(torch.randn(32, 100, 1, 1))
    mixed = real.lerp(fake.detach(), torch.rand(32, 1, 1, 1)).requires_grad_()
    (slopes,) = torch.autograd.grad(critic(mixed).sum(), mixed, create_graph=True)
    loss = critic(fake.detach()).mean() - critic(real).mean() + 10 * (slopes.flatten(1).norm(dim=1) - 1).square().mean()
    optimizers[0].zero_grad()
    loss.backward()
    optimizers[0].step()
    optimizers[1].zero_grad()
    (-critic(fake).mean()).backward()
    optimizers[1].step()
    common.log_step(loss, updates=2)
