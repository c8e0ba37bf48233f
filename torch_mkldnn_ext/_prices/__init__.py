"""The planner's prices: the cycles for each unit of each kind of work.

Each tier has a file of them in this folder. The `tune` command writes one for the user's CPU, which takes precedence.
"""

import hashlib
import json
import math
import os
import statistics
import warnings
from pathlib import Path
from typing import NamedTuple

import torch

_VERSION = 1
_FOLDER = Path(__file__).parent


class Prices(NamedTuple):
    cycles: dict[str, float]
    source: str  # as `check` prints it


in_use: dict[str, Prices] = {}  # for each tier


def own_file(tier: str) -> Path:
    """The name stands for the kind of CPU, since the machines of a cluster share their home folders."""
    traits = torch.cpu.get_capabilities()
    kind = [traits.get("cpu_name"), traits.get("l2_cache_size"), sorted(k for k, v in traits.items() if v is True)]
    folder = Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "torch_mkldnn_ext")
    return folder / f"prices-{tier}-{hashlib.sha256(repr(kind).encode()).hexdigest()[:12]}.json"


def read(path: Path) -> Prices:
    stored = json.loads(path.read_bytes())
    if stored["version"] > _VERSION:
        raise ValueError(f"its format is version {stored['version']}, and this release reads up to {_VERSION}")
    cycles = {kind: float(price) for kind, price in stored["prices"].items()}
    if wrong := [kind for kind, price in cycles.items() if not 0 < price < math.inf]:
        raise ValueError(f"the price of {wrong[0]} is not a positive number")
    return Prices(cycles, str(stored["source"]))


def write(path: Path, prices: Prices) -> None:
    """Writes to whatever the path names, so that a link stays a link and a device stays a device."""
    cycles = {kind: float(f"{price:.3g}") for kind, price in prices.cycles.items()}
    text = json.dumps({"version": _VERSION, "source": prices.source, "prices": cycles}, indent=2) + "\n"
    if path.exists() and not (path.is_file() and path.stat().st_nlink == 1):
        path.write_text(text)
        return
    path = Path(os.path.realpath(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.{os.getpid()}")  # another process may be reading
    draft.write_text(text)
    draft.replace(path)


def built_in(tier: str) -> Prices:
    return read(_FOLDER / f"{tier}.json")


def use(tier: str, prices: Prices) -> None:
    torch.ops._mkldnn_ext.set_prices(tier, prices.cycles)
    in_use[tier] = prices


def _completed(own: dict[str, float], defaults: dict[str, float]) -> dict[str, float]:
    """Another release may have other kinds of work. Those that are missing get their defaults, at this CPU's speed."""
    speed = statistics.median(own.get(kind, price) / price for kind, price in defaults.items())
    return {kind: own.get(kind, price * speed) for kind, price in defaults.items()}


def load() -> None:
    for path in _FOLDER.glob("*.json"):
        use(path.stem, read(path))
    tier = torch.ops._mkldnn_ext.tier()
    if not os.path.isfile(path := own_file(tier)):
        return
    try:
        own = read(path)
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        advice = "Run `python -m torch_mkldnn_ext tune` to write it again, or add --reset to delete it."
        warnings.warn(f"torch_mkldnn_ext ignores {path}: {error!r}. {advice}", stacklevel=2)
    else:
        use(tier, Prices(_completed(own.cycles, in_use[tier].cycles), own.source))
