"""The process's memory, for code that times and measures."""

import ctypes
import re
from pathlib import Path


def keep_pages() -> None:
    """Make glibc's malloc hold on to freed memory, as tcmalloc does. That spares stock and oneDNN their page faults."""
    trim_threshold, most_mappings = -1, -4  # M_TRIM_THRESHOLD and M_MMAP_MAX
    for parameter, value in ((trim_threshold, -1), (most_mappings, 0)):
        ctypes.CDLL(None).mallopt(parameter, value)


def peak_megabytes() -> float:
    """Unlike getrusage's figure, it does not include the parent's peak."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024
