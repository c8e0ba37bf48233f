"""MONAI's SegResNet with a Dice loss, on randomly flipped volumes."""

import common
import torch
from monai import data, losses, transforms, utils
from monai.networks.nets import SegResNet

utils.set_determinism(0)
volumes = [{"image": x, "label": (x > 0.3).long()} for x in common.blobs(2 * common.STEPS, 1, 64, 64, 64)]
augment = transforms.Compose([transforms.RandFlipd(["image", "label"], 0.5), transforms.ToTensord(["image", "label"])])
model, criterion = SegResNet(init_filters=16, dropout_prob=0.2), losses.DiceCELoss(to_onehot_y=True, softmax=True)
optimizer = torch.optim.Adam(model.parameters(), 1e-4)
for batch in data.DataLoader(data.Dataset(volumes, augment), batch_size=2):
    optimizer.zero_grad()
    loss = criterion(model(batch["image"]), batch["label"])
    loss.backward()
    optimizer.step()
    common.log_step(loss)
