"""The process's memory, for code that times and measures."""

import contextlib
import ctypes
import re
from pathlib import Path

# These are glibc's numbers for the parameters of mallopt.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4


def keep_pages() -> None:
    """Make glibc's malloc hold on to freed memory, as tcmalloc does. That spares stock and oneDNN their page faults."""
    for parameter, value in ((_M_TRIM_THRESHOLD, -1), (_M_MMAP_MAX, 0)):
        ctypes.CDLL(None).mallopt(parameter, value)


def stop_keeping_pages() -> None:
    """glibc no longer adapts its thresholds after `keep_pages`, so they get the largest values that it would choose."""
    for parameter, value in ((_M_TRIM_THRESHOLD, 64 << 20), (_M_MMAP_THRESHOLD, 32 << 20), (_M_MMAP_MAX, 65536)):
        ctypes.CDLL(None).mallopt(parameter, value)
    return_free_pages()


def return_free_pages() -> None:
    ctypes.CDLL(None).malloc_trim(0)


def peak_megabytes() -> float:
    """The peak of resident memory. Unlike getrusage's figure, it does not include the parent's peak."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def reset_peak() -> None:
    with contextlib.suppress(OSError):  # Some containers have no such file.
        Path("/proc/self/clear_refs").write_text("5")  # See clear_refs in proc(5).
