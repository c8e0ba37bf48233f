"""Names for the modules that run during a report. The extension knows each by a number, and 0 stands for none."""

import itertools
import threading
from collections.abc import Container

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

names = ["(outside modules)"]
_number_by_name: dict[str, int] = {}
_number_by_module = WeakIdKeyDictionary()  # It maps each live module to its number.
_lock = threading.Lock()


def number_of(module: nn.Module, outermost: bool) -> int | None:
    """An outermost module names all that it holds. One that no such module holds has no number of its own."""
    if outermost and module not in _number_by_module:
        with _lock:
            _name_all(module)
    number: int | None = _number_by_module.get(module)
    return number


def unused_name(root: nn.Module, taken: Container[str]) -> str:
    """Returns the name of the module's class, with a number if another model has that already."""
    kind = type(root).__name__
    candidates = itertools.chain([kind], (f"{kind}#{count}" for count in itertools.count(2)))
    return next(name for name in candidates if name not in taken)


def _name_all(root: nn.Module) -> None:
    for name, module in root.named_modules(
        prefix=unused_name(root, {names[number] for number in _number_by_module.values()})
    ):
        if name not in _number_by_name:
            _number_by_name[name] = len(names)
            names.append(name)
        _number_by_module[module] = _number_by_name[name]


def forget_modules() -> None:
    with _lock:
        _number_by_module.clear()
