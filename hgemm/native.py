"""Builds and loads the optional native launcher, native.cpp. Everything works without it, a few microseconds slower."""

import hashlib
import importlib.util
import os
import subprocess
import sysconfig
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import torch

from hgemm.files import cache_directory, publish

_SOURCE = Path(__file__).with_suffix(".cpp")


def _library_path() -> Path:
    """Each PyTorch and Python needs a build of its own."""
    identity = f"{torch.__version__} {torch.__file__} {sysconfig.get_config_var('SOABI')}".encode()
    return cache_directory() / "native" / f"{hashlib.sha256(identity + _SOURCE.read_bytes()).hexdigest()[:24]}.so"


def build_launcher() -> Path:
    """Compiles it into the cache, once, for this and later processes. Needs a C++ compiler and Python's headers."""
    if not (path := _library_path()).exists():
        root = Path(torch.__file__).parent
        headers = (root / "include", root / "include/torch/csrc/api/include", sysconfig.get_path("include"))
        with tempfile.TemporaryDirectory() as scratch:
            command = [
                *(os.environ.get("CXX", "c++"), "-O2", "-std=c++20", "-shared", "-fPIC", "-fvisibility=hidden"),
                *(f"-isystem{directory}" for directory in headers),
                *(
                    str(_SOURCE),
                    "-o",
                    f"{scratch}/native.so",
                    f"-L{root}/lib",
                    "-ltorch_python",
                    "-ltorch_cpu",
                    "-lc10",
                ),
            ]
            try:
                subprocess.run(command, check=True, capture_output=True, text=True)
            except (OSError, subprocess.CalledProcessError) as error:
                detail = getattr(error, "stderr", str(error)).strip()[:1000]
                raise RuntimeError(f"cannot build the native launcher; set CXX to a C++20 compiler: {detail}") from None
            publish(path, Path(scratch, "native.so").read_bytes())
    load.cache_clear()
    return path


@cache
def load() -> Any:
    """The extension module, or None if it has not been built."""
    path = _library_path()
    spec = importlib.util.spec_from_file_location("hgemm_native", path) if path.exists() else None
    if spec is None or spec.loader is None:
        return None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
