"""A CRNN that reads lines of text with a CTC loss, in plain torch."""

import common
import torch
import torch.nn.functional as F
from torch import nn


class Reader(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for inputs, outputs, pool in ((1, 64, (2, 2)), (64, 128, (2, 2)), (128, 256, (2, 1)), (256, 256, (4, 1))):
            layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(pool)]
        self.features = nn.Sequential(*layers)
        self.recurrent = nn.LSTM(256, 192, 2, dropout=0.1, bidirectional=True)
        self.letters = nn.Linear(384, 37)

    def forward(self, lines: torch.Tensor) -> torch.Tensor:
        columns = self.features(lines).squeeze(2).permute(2, 0, 1)
        return F.log_softmax(self.letters(self.recurrent(columns)[0]), 2)


torch.manual_seed(0)
model = Reader()
optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
for lines in common.blobs(24 * common.STEPS, 1, 32, 160).split(24):
    lengths = torch.randint(4, 15, [len(lines)])
    loss = F.ctc_loss(model(lines), torch.randint(1, 37, (len(lines), 14)), torch.full_like(lengths, 40), lengths)
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 5)
    optimizer.step()
    common.log_step(loss)
