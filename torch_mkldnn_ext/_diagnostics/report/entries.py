"""What a report holds, and its totals."""

import collections
import dataclasses
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

_Key = TypeVar("_Key", bound=Hashable)
FALLBACKS = ("dense fallback", "oneDNN")


@dataclasses.dataclass
class Row:
    operator: str
    direction: str
    shapes: str
    implementation: str
    reason: str  # why no faster implementation ran
    calls: int = 0
    seconds: float = 0.0
    bytes_copied: int = 0  # only to change layout
    guarded_seconds: float = 0.0  # of `seconds`: the passes that a guard has repaired, or has sent to another plan


@dataclasses.dataclass
class Entry(Row):
    """One module's part of a row."""

    module: str = ""
    copy_seconds: float = 0.0  # of `seconds`
    in_step: bool = False

    @property
    def is_as_fast(self) -> bool:
        """Whether the extension chose torch's kernel for its speed."""
        return "is as fast" in self.reason or "is the fastest" in self.reason


@dataclasses.dataclass
class Split:
    """Time, by where it went."""

    kernel_seconds: float = 0.0
    fallback_seconds: float = 0.0
    order_seconds: float = 0.0  # in changes of the order of memory

    @property
    def seconds(self) -> float:
        return self.kernel_seconds + self.fallback_seconds + self.order_seconds


def split(entries: Iterable[Entry]) -> Split:
    result = Split()
    for entry in entries:
        copying = entry.seconds if entry.implementation == "copy" else entry.copy_seconds
        result.order_seconds += copying
        if entry.implementation in FALLBACKS:
            result.fallback_seconds += entry.seconds - copying
        else:
            result.kernel_seconds += entry.seconds - copying
    return result


def guarded_seconds(rows: Iterable[Row]) -> float:
    return sum(row.guarded_seconds for row in rows)


def grouped(entries: Iterable[Entry], key: Callable[[Entry], _Key]) -> dict[_Key, list[Entry]]:
    """The slowest group comes first."""
    groups = collections.defaultdict(list)
    for entry in entries:
        groups[key(entry)].append(entry)
    return dict(sorted(groups.items(), key=lambda item: -sum(entry.seconds for entry in item[1])))


def rows_of(entries: Iterable[Entry]) -> list[Row]:
    groups = grouped(entries, lambda e: (e.operator, e.direction, e.shapes, e.implementation, e.reason))
    totals = ("calls", "seconds", "bytes_copied", "guarded_seconds")
    return [Row(*key, *(sum(getattr(e, name) for e in group) for name in totals)) for key, group in groups.items()]


def splits(entries: Iterable[Entry], key: Callable[[Entry], _Key]) -> dict[_Key, Split]:
    return {name: split(group) for name, group in grouped(entries, key).items()}
