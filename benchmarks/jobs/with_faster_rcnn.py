"""torchvision's Faster R-CNN on a ResNet-50 with a feature pyramid, from scratch and on images of varying size."""

import common
import torch
from torchvision.models.detection import fasterrcnn_resnet50_fpn

torch.manual_seed(0)
model = fasterrcnn_resnet50_fpn(weights_backbone=None, num_classes=3, min_size=256, box_batch_size_per_image=128)
optimizer = torch.optim.SGD(model.parameters(), 1e-4, momentum=0.9)
for step in range(common.STEPS):
    images = list(common.blobs(2, 3, 256, 300 + 7 * (step % 12)).sigmoid())
    corners = torch.rand(2, 3, 2) * 150
    targets = [{"boxes": torch.cat([c, c + 80], 1), "labels": torch.randint(1, 3, [3])} for c in corners]
    loss = torch.stack(list(model(images, targets).values())).sum()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    common.log_step(loss)
