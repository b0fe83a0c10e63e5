"""Bounds what a child process may take."""

import os
import resource

import psutil

_NICENESS = 5


def limit_memory(memory_mb: int) -> None:
    """To this much more than it has now, and with no core file if it crashes."""
    limit = psutil.Process().memory_info().vms + (memory_mb << 20)
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def give_way() -> None:
    """A pool fills every core, and the one process that feeds the GPU must not queue behind it."""
    os.nice(_NICENESS)
