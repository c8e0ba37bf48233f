"""Training steps of a private copy of a model, and their time, memory and results."""

import contextlib
import copy
import itertools
import random
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from .._routing.convert import to_dense
from .tensors import float_tensors

Loss = Callable[[Any], Tensor]
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def mean_squares(output: Any) -> Tensor:
    if not (tensors := float_tensors(output)):
        raise TypeError(f"bench: the model's {type(output).__name__} output has no floating-point tensor; pass loss=")
    return torch.stack([tensor.to_dense().float().square().mean() for tensor in tensors]).sum()


@contextlib.contextmanager
def same_random_numbers() -> Iterator[None]:
    """Puts back the generators of torch, Python and NumPy, so that every such block draws the same."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def stock_copy(model: nn.Module) -> nn.Module:
    """Returns a deep copy that is not converted."""
    # deepcopy refuses a tensor with a history, such as weight_norm's weight, and a lazy buffer.
    held = itertools.chain.from_iterable((*vars(m).values(), *m._buffers.values()) for m in model.modules())
    memo: dict[int, Any] = {}
    for value in held:
        if isinstance(value, nn.UninitializedBuffer):
            memo[id(value)] = nn.UninitializedBuffer().to(value.dtype)
        elif isinstance(value, Tensor) and not value.is_leaf:
            memo[id(value)] = value.detach().clone()
    return to_dense(copy.deepcopy(model, memo))


class Trial:
    """A step is forward, loss, backward and SGD. Its learning rate is 0, so every step does the same work."""

    def __init__(
        self, model: nn.Module, inputs: tuple[Any, ...], loss: Loss, bf16: bool = False, channels_last: bool = False
    ) -> None:
        self.model, self.inputs, self.loss = model, inputs, loss
        self.bf16, self.channels_last = bf16, channels_last
        for parameter in model.parameters():
            parameter.data = self._ordered(parameter.data)
        self.optimizer = torch.optim.SGD([{"params": list(model.parameters())}], lr=0.0, momentum=0.9)
        self.times: list[float] = []

    def _ordered(self, tensor: Tensor) -> Tensor:
        order = _CHANNELS_LAST.get(tensor.dim()) if self.channels_last else None
        return tensor if order is None else tensor.contiguous(memory_format=order)

    def fresh_inputs(self) -> tuple[Any, ...]:
        """Returns copies, since a model may write to its input."""

        def fresh(tensor: Tensor) -> Tensor:
            ordered = self._ordered(tensor.detach().to_dense())
            return ordered.detach().requires_grad_(tensor.requires_grad).clone()

        inputs: tuple[Any, ...] = tree_map_only(Tensor, fresh, self.inputs)
        return inputs

    def _step(self, inputs: tuple[Any, ...]) -> Any:
        self.optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.bfloat16, enabled=self.bf16):
            output = self.model(*inputs)
            loss = self.loss(output)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            got = f"size {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise TypeError(f"bench: loss must return a tensor of one element, got {got}")
        if loss.requires_grad:
            loss.backward()
            self.optimizer.step()
        return output

    def step(self) -> Any:
        inputs = self.fresh_inputs()
        with same_random_numbers():
            start = time.perf_counter()
            output = self._step(inputs)
            self.times.append(time.perf_counter() - start)
        return output

    def results(self) -> tuple[list[Tensor], list[Tensor]]:
        """Returns the outputs and the parameters' gradients of one step."""
        outputs = [tensor.detach().to_dense() for tensor in float_tensors(self.step())]
        gradients = [p.grad.to_dense() for p in self.model.parameters() if p.grad is not None]
        return outputs, gradients

    def megabytes(self) -> float:
        """Returns the most memory that one step's tensors take at once."""
        inputs = self.fresh_inputs()
        self.optimizer.zero_grad()
        # The newer profiler writes to stderr.
        profiler: Any = torch.autograd
        records = {"shapes": False, "memory": True, "stacks": False, "flops": False, "modules": False}
        config = profiler.ProfilerConfig(
            profiler.ProfilerState.CPU, *records.values(), torch.profiler._ExperimentalConfig()
        )
        profiler._enable_profiler_legacy(config)
        try:
            with same_random_numbers():
                self._step(inputs)
        finally:
            events = list(itertools.chain(*profiler._disable_profiler_legacy()))
        changes = sorted((events[0].cpu_elapsed_us(event), event.cpu_memory_usage()) for event in events)
        peak: int = max(itertools.accumulate((change for _, change in changes), initial=1))
        return peak / 2**20
