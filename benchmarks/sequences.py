"""Times random recurrent layers, attention and batched products beside stock, forward and backward."""

import argparse
import copy
import math
import random
import statistics
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from timing import fastest
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence

import torch_mkldnn_ext as ext
from torch_mkldnn_ext._diagnostics.memory import keep_pages

MOST_PRODUCTS = 4e8  # multiplications in a forward pass, which keeps a case to some milliseconds


def log_uniform(rng: random.Random, low: int, high: int) -> int:
    return round(low * math.pow(high / low, rng.random()))


class Recurrent(nn.Module):
    def __init__(self, rng: random.Random) -> None:
        super().__init__()
        while True:
            steps, batch = log_uniform(rng, 2, 300), log_uniform(rng, 1, 128)
            inputs, units = log_uniform(rng, 2, 1024), log_uniform(rng, 8, 1024)
            layers, directions = rng.choice([1, 1, 2]), rng.choice([1, 2])
            if steps * batch * 4 * units * (inputs + units) * layers * directions < MOST_PRODUCTS:
                break
        kind = rng.choice([nn.LSTM, nn.LSTM, nn.GRU])
        options: dict[str, Any] = {"proj_size": units // 2} if kind is nn.LSTM and rng.random() < 0.1 else {}
        self.layer = kind(inputs, units, layers, bidirectional=directions == 2, **options)
        self.lengths = sorted(rng.choices(range(1, steps + 1), k=batch), reverse=True) if rng.random() < 0.2 else None
        self.inputs = [torch.randn(steps, batch, inputs)]
        self.description = f"{self.layer}, {steps} steps of {batch}{', packed' if self.lengths else ''}"

    def forward(self, x: Tensor) -> Any:
        return self.layer(pack_padded_sequence(x, self.lengths))[0].data if self.lengths else self.layer(x)[0]


class Attention(nn.Module):
    def __init__(self, rng: random.Random) -> None:
        super().__init__()
        while True:
            batch, key_heads, group = log_uniform(rng, 1, 64), log_uniform(rng, 1, 12), rng.choice([1, 1, 1, 4])
            queries, width = log_uniform(rng, 16, 2048), rng.choice([8, 16, 32, 48, 64, 64, 80, 128, 256])
            keys = rng.choice([queries, log_uniform(rng, 4, 2048)])
            if 2 * batch * key_heads * group * queries * keys * max(width, 32) < MOST_PRODUCTS:
                break
        self.kind = rng.choice(["none", "causal", "padding", "random", "bias"])
        self.mask = {
            "padding": torch.arange(keys) < torch.randint(keys // 2, keys + 1, (batch, 1, 1, 1)),
            "random": torch.rand(queries, keys) < 0.8,
            "bias": torch.randn(1, key_heads * group, queries, keys),
        }.get(self.kind)
        sizes = [(queries, key_heads * group), (keys, key_heads), (keys, key_heads)]
        self.inputs = [torch.randn(batch, *size, width).transpose(1, 2) for size in sizes]
        self.description = f"{list(self.inputs[0].shape)} on {list(self.inputs[1].shape)}, mask: {self.kind}"

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        causal = self.kind == "causal"
        return F.scaled_dot_product_attention(query, key, value, self.mask, is_causal=causal, enable_gqa=True)


class BatchedProduct(nn.Module):
    def __init__(self, rng: random.Random) -> None:
        super().__init__()
        while True:
            batch = log_uniform(rng, 1, 256)
            rows, terms, columns = (log_uniform(rng, 16, 1024) for _ in range(3))
            if batch * rows * terms * columns < MOST_PRODUCTS:
                break
        factors = [torch.randn(batch, rows, terms), torch.randn(batch, terms, columns)]
        self.inputs = [rng.choice([factor, factor.mT.contiguous().mT]) for factor in factors]
        self.description = " times ".join(f"{list(t.shape)} at strides {t.stride()}" for t in self.inputs)

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        return first.bmm(second)


class Multihead(nn.Module):
    """nn.MultiheadAttention with its defaults, under which it also returns its weights."""

    def __init__(self, rng: random.Random) -> None:
        super().__init__()
        while True:
            batch, length = log_uniform(rng, 1, 64), log_uniform(rng, 16, 1024)
            heads = log_uniform(rng, 1, 12)
            width = heads * rng.choice([16, 32, 48, 64])
            if batch * length * width * (2 * length + 4 * width) < 2 * MOST_PRODUCTS:
                break
        self.layer = nn.MultiheadAttention(width, heads)
        self.inputs = [torch.randn(length, batch, width)]
        self.description = f"{heads} heads on {list(self.inputs[0].shape)}"

    def forward(self, x: Tensor) -> Any:
        return self.layer(x, x, x)[0]


# Each kind of model, with the operators that are ours in it.
KINDS: dict[str, tuple[type[Recurrent | Attention | BatchedProduct | Multihead], tuple[str, ...]]] = {
    "recurrent": (Recurrent, ("lstm", "gru")),
    "attention": (Attention, ("attention",)),
    "bmm": (BatchedProduct, ("bmm",)),
    "multihead": (Multihead, ("bmm",)),
}


def stepper(model: nn.Module, inputs: list[Tensor], bf16: bool) -> Callable[[], None]:
    def step() -> None:
        model.zero_grad()
        with torch.autocast("cpu", enabled=bf16):
            y = model(*(x.detach().requires_grad_() for x in inputs))
        y.backward(y.detach())

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=KINDS)
    parser.add_argument("--cases", type=int, default=100)
    parser.add_argument("--first", type=int, default=0, help="the seed of the first case")
    parser.add_argument("--bf16", action="store_true", help="run under CPU autocast")
    parser.add_argument("--show", type=float, default=0.95, help="print the cases under this ratio")
    args = parser.parse_args()
    keep_pages()
    make_model, operators = KINDS[args.kind]
    ratios = []
    for seed in range(args.first, args.first + args.cases):
        model = make_model(random.Random(seed))
        steps = [stepper(side, model.inputs, args.bf16) for side in (model, ext.to_mkldnn(copy.deepcopy(model)))]
        with ext.report() as report:
            steps[1]()
        if not any(row.operator in operators and row.implementation == "fused" for row in report.rows):
            continue
        stock, ours = fastest(*steps, rounds=3)
        if stock < ours:  # A loss may be noise, so it is measured again at length.
            stock, ours = fastest(*steps, rounds=15)
        ratios.append(stock / ours)
        if ratios[-1] < args.show:
            print(f"{ratios[-1]:.2f}x  seed {seed}: {model.description}; stock {stock * 1e3:.2f} ms", flush=True)
    losses = sum(ratio < 0.95 for ratio in ratios)
    mean = statistics.geometric_mean(ratios)
    print(f"{len(ratios)} of {args.cases} ran on our kernels, and {losses} of those under 0.95x")
    print(f"worst {min(ratios):.2f}x, geometric mean {mean:.2f}x")


if __name__ == "__main__":
    main()
