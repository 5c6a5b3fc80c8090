"""`trtamp.build_plugins`."""

from __future__ import annotations

from collections.abc import Iterable

from trtamp.files import PathLike
from trtamp.progress import Progress
from trtamp.runtime.plugin_library import PluginLibrary, build_library
from trtamp.runtime.targets import parse_gpus


def build_plugins(
    include: PathLike | None = None, *, gpu: str | Iterable[str] | None = None, progress: bool | Progress = False
) -> PluginLibrary:
    """Compile the Multicast and Requantize plugins against TensorRT's headers, or find them in the cache."""
    with Progress.of(progress).stage("compile plugins"):
        return build_library(include, parse_gpus(gpu))
