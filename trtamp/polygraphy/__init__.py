"""trtamp inside Polygraphy: `polygraphy run --trtamp`, and runners and loaders for scripts."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trtamp.polygraphy.loaders import CompiledModel, DataFromFiles
    from trtamp.polygraphy.runner import TrtampRunner

__all__ = ["CompiledModel", "DataFromFiles", "TrtampRunner"]


def __getattr__(name: str) -> Any:
    # Polygraphy imports the plugin on every run, whether or not --trtamp is given.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{'runner' if name == 'TrtampRunner' else 'loaders'}"), name)
