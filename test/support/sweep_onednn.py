"""Compares random convolutions on oneDNN, in f32 and bf16, with float64: sweep_onednn.py COUNT [FIRST]

oneDNN can crash or hang, so the work is done in a child process, which is replaced when it dies. What this finds has to
be kept from oneDNN by the rules in csrc/kernels/conv/planner/onednn_plans.cpp.
"""

import ctypes
import multiprocessing
import random
import sys
from typing import NamedTuple

import torch
import torch.nn.functional as F

import torch_mkldnn_ext as ext

SECONDS = 60
M_PERTURB = -6


class Layer(NamedTuple):
    size: tuple
    outputs: int
    kernel: tuple
    stride: tuple = (1,)
    padding: tuple = (0,)
    dilation: tuple = (1,)
    groups: int = 1


KNOWN = [
    Layer((1, 24, 40, 40), 24, (5, 5), padding=(4,), dilation=(2,)),
    Layer((1, 24, 96, 96), 24, (3, 3), padding=(2,), dilation=(2,)),
    Layer((2, 16, 2, 9, 9), 40, (3, 3, 3), padding=(1, 1, 0)),
    Layer((2, 16, 60), 16, (3,), stride=(2,), dilation=(3,)),
    Layer((3, 8, 369, 378), 8, (1, 1), stride=(9,)),
    Layer((4, 16, 1, 250), 16, (1, 16), padding=(0, 8), groups=16),
    Layer((2, 70, 2, 2), 140, (3, 3), stride=(1, 3), padding=(1,), groups=70),
    Layer((3, 1, 2, 2), 70, (3, 3), stride=(1, 2), padding=(1,)),
    Layer((1, 39, 2, 12, 5), 96, (4, 4, 3), stride=(2, 1, 2), padding=(3, 0, 1), groups=3),
    Layer((3, 13, 280), 40, (1,), stride=(2,)),
    Layer((2, 32, 120), 64, (9,), stride=(4,), padding=(24,), dilation=(6,)),
]


def draw(seed):
    if seed < len(KNOWN):
        return KNOWN[seed]
    rng = random.Random(seed)
    rank, widths = rng.choice([1, 2, 2, 2, 3]), [1, 2, 3, 8, 13, 16, 24, 32, 40, 64, 70]
    groups = rng.choice([1, 1, 1, 1, 2, 3, rng.choice(widths)])
    inputs, outputs = rng.choices(widths if groups < 4 else [1, 1, 2], k=2)
    kernel = rng.choices([1, 1, 2, 3, 3, 3, 4, 5, 7, 9, 16][: 8 if rank == 3 else 11], k=rank)
    stride = rng.choices(rng.choice([[1], [1, 2], [1, 2, 3, 4, 9]]), k=rank)
    dilation = rng.choices(rng.choice([[1], [1], [1, 2, 3, 6]]), k=rank)
    spans = [(k - 1) * d + 1 for k, d in zip(kernel, dilation, strict=True)]
    padding = [rng.choice([0, span // 2, span // 2, rng.randrange(5)]) for span in spans]
    rooms = [3, 6, *[[0, 300, 30, 9][rank]] * 3, *[400] * (rank == 2 and inputs * outputs * max(kernel) < 200)]
    size = [max(1, span - 2 * p) + rng.randrange(rng.choice(rooms)) for span, p in zip(spans, padding, strict=True)]
    return Layer(
        (rng.randint(1, 3), inputs * groups, *size), outputs * groups, kernel, stride, padding, dilation, groups
    )


def passes(layer, x, weight):
    x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_()
    y = getattr(F, f"conv{x.dim() - 2}d")(x, weight, None, *layer[3:]).to_dense()
    grad = torch.randn(y.shape, generator=torch.Generator().manual_seed(0)).bfloat16().to(y.dtype)
    return [t.detach().to_dense().double() for t in (y, *torch.autograd.grad(y, (x, weight), grad))]


def faults(layer):
    x, weight = torch.randn(layer.size), torch.randn(layer.outputs, layer.size[1] // layer.groups, *layer.kernel)
    x, weight = x.bfloat16(), weight.bfloat16()
    expected = passes(layer, x.double(), weight.double())
    for dtype, limit in ((torch.float32, 2e-5), (torch.bfloat16, 1e-2)):
        with ext.flags(onednn=True):
            results = passes(layer, x.to(dtype).to_mkldnn(), weight.to(dtype))
        for name, got, want in zip(("output", "input gradient", "weight gradient"), results, expected, strict=True):
            if not (got - want).norm() <= limit * want.norm():
                yield f"wrong {name} in {dtype}"


def serve(pipe):
    ctypes.CDLL(None).mallopt(M_PERTURB, 0x80)  # fills new memory with huge values, so that reading it shows
    while True:
        seed = pipe.recv()
        torch.manual_seed(seed)
        torch.set_num_threads(1 + seed % 2)
        pipe.send(list(faults(draw(seed))))


def main(count, first=0):
    child, failures = None, 0
    for seed in range(first, first + count):
        if child is None:
            pipe, other_end = multiprocessing.Pipe()
            child = multiprocessing.get_context("fork").Process(target=serve, args=(other_end,), daemon=True)
            child.start()
            other_end.close()
        pipe.send(seed)
        try:
            found = pipe.recv() if pipe.poll(SECONDS) else ["no answer"]
        except EOFError:
            found = ["crash"]
        if found:
            print(f"seed {seed}: {', '.join(found)}: {draw(seed)}", flush=True)
            child.kill()
            child, failures = None, failures + 1
    print(f"{count - failures} of {count} pass")
    return failures


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])) > 0)
