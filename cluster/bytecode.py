"""Keeps Python's bytecode in our cache, where an installation has none and will get none."""

import importlib.util
import os
import sys
from collections.abc import Iterable
from pathlib import Path

from hgemm.files import cache_directory

_SLOW_TO_COMPILE = ("torch", "transformers", "vllm")


def keep_bytecode(packages: Iterable[str] = _SLOW_TO_COMPILE) -> None:
    """For this process and its children.

    Many images install without bytecode and set PYTHONDONTWRITEBYTECODE. Four processes start one after another before
    vLLM is ready, and each would compile these packages anew. A PYTHONPYCACHEPREFIX of the user's own is left to stand.
    """
    if not sys.dont_write_bytecode or sys.pycache_prefix:
        return
    specs = filter(None, map(importlib.util.find_spec, (name for name in packages if name not in sys.modules)))
    if any(spec.cached and not Path(spec.cached).exists() for spec in specs):
        os.environ["PYTHONPYCACHEPREFIX"] = sys.pycache_prefix = str(cache_directory() / "bytecode")
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        sys.dont_write_bytecode = False
