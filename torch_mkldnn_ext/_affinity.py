"""The cores that the process may use, read before the package imports torch.

Under OMP_PROC_BIND, OMP_PLACES or GOMP_CPU_AFFINITY, OpenMP binds the thread that loads it to one place. A program
that this thread starts would inherit that place, and put all of its threads there.
"""

import os

_CORES = os.sched_getaffinity(0)


def restore_affinity() -> None:
    os.sched_setaffinity(0, _CORES)
