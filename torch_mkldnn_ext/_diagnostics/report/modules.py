"""Names for the modules that run during a report. The extension knows each by a number, and 0 stands for none."""

import itertools
import threading
from collections.abc import Container

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

names = ["(outside modules)"]
_numbers: dict[str, int] = {}
_known = WeakIdKeyDictionary()  # the number of each live module
_lock = threading.Lock()


def number_of(module: nn.Module, outermost: bool) -> int | None:
    """An outermost module names all that it holds. One that no such module holds has no number of its own."""
    if outermost and module not in _known:
        with _lock:
            _name_all(module)
    number: int | None = _known.get(module)
    return number


def unused_name(root: nn.Module, taken: Container[str]) -> str:
    """The name of its class, with a number if another model has that already."""
    kind = type(root).__name__
    candidates = itertools.chain([kind], (f"{kind}#{count}" for count in itertools.count(2)))
    return next(name for name in candidates if name not in taken)


def _name_all(root: nn.Module) -> None:
    for name, module in root.named_modules(prefix=unused_name(root, {names[number] for number in _known.values()})):
        if name not in _numbers:
            _numbers[name] = len(names)
            names.append(name)
        _known[module] = _numbers[name]


def forget_modules() -> None:
    with _lock:
        _known.clear()
