"""Trains a new head on a frozen, pretrained ResNet-50 with fastai, whose optimizer is a loop of its own."""

import common
import torch
from fastai.callback.core import Callback
from fastai.data.core import DataLoaders
from fastai.losses import CrossEntropyLossFlat
from fastai.vision.learner import vision_learner
from sample_photos import random_crops


class Log(Callback):  # type: ignore[misc]
    def after_backward(self) -> None:
        common.log_step(self.loss)


torch.manual_seed(0)
data = [(image, torch.tensor(i % 2)) for i, image in enumerate(random_crops(8 * common.STEPS, 224))]
loaders = DataLoaders.from_dsets(data, data[:8], bs=8, num_workers=0)
learner = vision_learner(loaders, "resnet50.a1_in1k", normalize=False, n_out=2, loss_func=CrossEntropyLossFlat())
learner.fit(1, 1e-3, cbs=Log())
