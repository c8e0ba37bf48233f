"""A diffusion U-Net under accelerate, with a moving average of its weights."""

import accelerate
import common
import diffusers
import torch
from diffusers.training_utils import EMAModel

accelerate.utils.set_seed(0)
accelerator, scheduler = accelerate.Accelerator(cpu=True), diffusers.DDPMScheduler()
model = diffusers.UNet2DModel(
    block_out_channels=(64, 128, 128),
    layers_per_block=1,
    down_block_types=("DownBlock2D", "DownBlock2D", "AttnDownBlock2D"),
    up_block_types=("AttnUpBlock2D", "UpBlock2D", "UpBlock2D"),
)
average = EMAModel(model.parameters())
loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(common.blobs(4 * common.STEPS, 3, 64, 64)), 4)
model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 1e-4), loader)
for (images,) in loader:
    noise, times = torch.randn_like(images), torch.randint(1000, [len(images)])
    loss = torch.nn.functional.mse_loss(model(scheduler.add_noise(images, noise, times), times).sample, noise)
    accelerator.backward(loss)
    accelerator.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    average.step(model.parameters())
    common.log_step(loss)
