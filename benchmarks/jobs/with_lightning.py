"""torchvision's ResNet-18 under Lightning, with a loader's worker."""

from typing import Any

import common
import lightning
import torch
import torchvision
from torch.utils.data import DataLoader, TensorDataset


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.network = torchvision.models.resnet18(num_classes=10)

    def training_step(self, batch: Any) -> torch.Tensor:
        loss = torch.nn.functional.cross_entropy(self.network(batch[0]), batch[1])
        common.log_step(loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 1e-3, momentum=0.9)


lightning.seed_everything(0)
images = common.blobs(16 * common.STEPS, 3, 224, 224)
loader = DataLoader(TensorDataset(images, torch.randint(10, [len(images)])), 16, shuffle=True, num_workers=1)
lightning.Trainer(max_epochs=1, accelerator="cpu", logger=False, enable_checkpointing=False).fit(Classifier(), loader)
