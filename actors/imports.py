"""Imports are most of an actor's start. This keeps them short."""

import gc
import importlib
import sys

_UNWANTED = ("scipy", "sklearn")


def hide(package: str) -> None:
    """From now on, this process finds it not installed."""
    sys.modules.setdefault(package, None)  # type: ignore[arg-type]


def import_with_transformers(module: str) -> None:
    """transformers would import SciPy and scikit-learn, which come with MLflow, for features that we do not use."""
    hidden = [package for package in _UNWANTED if package not in sys.modules]
    for package in hidden:
        hide(package)
    gc.disable()  # It would search the new modules for garbage again and again.
    try:
        importlib.import_module(module)
        importlib.import_module("transformers.modeling_utils")
    finally:
        gc.freeze()
        gc.enable()
        for package in hidden:
            del sys.modules[package]
