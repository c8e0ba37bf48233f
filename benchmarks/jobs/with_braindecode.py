"""braindecode's EEGNet, on trials of 22 electrodes and 4 seconds."""

import common
import torch
from braindecode.models import EEGNet

torch.manual_seed(0)
model = EEGNet(n_chans=22, n_outputs=4, n_times=1000)
optimizer = torch.optim.AdamW(model.parameters())
for trials in torch.randn(common.STEPS, 64, 22, 1000):
    loss = torch.nn.functional.cross_entropy(model(trials), torch.randint(4, [len(trials)]))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    common.log_step(loss)
