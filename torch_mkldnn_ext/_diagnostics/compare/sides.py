"""Switches a process between stock and our kernels."""

import contextlib
import importlib
from collections.abc import Callable, Iterator

import torch
from torch import nn

from ..._routing.convert import to_dense, to_mkldnn
from ..._routing.entry import disable, enable
from .. import training


def switch(accelerated: bool, fp32_precision: str | None) -> None:
    """All that `run` changes in a process is turned on and off here. `fp32_precision` is the option of that name."""
    if accelerated:
        enable()
    else:
        disable()
    training.compiled_variant = int(accelerated)
    if fp32_precision:
        precision = fp32_precision if accelerated else "ieee"
        # torch refuses to read its older switch for matrix products once only the newer one has been set.
        torch.set_float32_matmul_precision({"ieee": "highest", "tf32": "high", "bf16": "medium"}[precision])
        torch.backends.mkldnn.conv.fp32_precision = precision  # type: ignore[attr-defined]


@contextlib.contextmanager
def postponed_conversions(give_up: Callable[[str], None]) -> Iterator[Callable[..., nn.Module]]:
    """A converted model has no stock side, so the script's own `to_mkldnn` takes effect when this block ends."""
    postponed: list[nn.Module] | None = []

    def convert_later(model: nn.Module, dtype: torch.dtype = torch.float32) -> nn.Module:
        if postponed is not None and dtype != torch.float32:
            give_up(f"stock has no counterpart of to_mkldnn(model, {dtype}). Compare under autocast, or use bench")
        if postponed is None:
            return to_mkldnn(model, dtype)
        postponed.append(to_dense(model))
        return model

    vars(importlib.import_module(__name__.partition(".")[0]))["to_mkldnn"] = convert_later
    yield convert_later
    models, postponed = postponed or [], None
    for model in models:
        to_mkldnn(model)
