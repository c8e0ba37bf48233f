"""Fine-tunes segmentation-models-pytorch's U-Net, with a pretrained encoder, on photos with Dice and cross entropy."""

import common
import segmentation_models_pytorch as smp
import torch
import torch.nn.functional as F
from sample_photos import random_crops

torch.manual_seed(0)
model, dice = smp.Unet("tu-resnet18.a1_in1k", classes=5), smp.losses.DiceLoss("multiclass")
optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
for images in random_crops(6 * common.STEPS, 224).split(6):
    labels = torch.bucketize(images.mean(1), torch.tensor([-1, -0.3, 0.3, 1]))  # The classes are bands of brightness.
    logits = model(images)
    loss = dice(logits, labels) + F.cross_entropy(logits, labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    common.log_step(loss)
