"""Which plugin libraries an engine is built with, and whether it keeps trtamp's own plugin nodes."""

from __future__ import annotations

import shutil
from dataclasses import dataclass
from pathlib import Path

from trtamp.artifacts.manifest import PLUGIN_LIBRARY
from trtamp.errors import InputError, MachineError
from trtamp.files import writing
from trtamp.graph.model import Model
from trtamp.graph.plugin_ops import plugin_nodes
from trtamp.options import BuildOptions
from trtamp.progress import Progress
from trtamp.runtime.plugin_library import PluginLibrary, build_library, plugin_paths
from trtamp.runtime.targets import Target


@dataclass(frozen=True)
class Plugins:
    given: tuple[str, ...] = ()
    """The user's own libraries."""
    kept: bool = False
    library: PluginLibrary | None = None
    notes: tuple[str, ...] = ()

    def for_model(self, typed: Model, folder: Path) -> list[str]:
        """What the builder must load. trtamp's own library is copied beside the engine."""
        if self.library is None or not plugin_nodes(typed):
            return list(self.given)
        with writing(folder / PLUGIN_LIBRARY):
            return [*self.given, str(shutil.copyfile(self.library.path, folder / PLUGIN_LIBRARY))]


def find_plugins(options: BuildOptions, wanted: bool, target: Target | None, progress: Progress) -> Plugins:
    given = tuple(plugin_paths(options.plugin_libraries))
    if not wanted:
        if options.include is not None:
            raise InputError("--include is for the plugin library. Add --plugins, or drop it.")
        return Plugins(given)
    if (target.backend if target else options.backend) == "rtx":
        note = "TensorRT-RTX aborts on plugin nodes, so they are standard operators with the same results."
        return Plugins(given, notes=(note,))
    try:
        with progress.stage("compile plugins"):
            library = build_library(options.include, ())
    except MachineError:
        if target or options.include is not None:
            raise
        note = (
            "Plugin nodes need their library. On the target, run `trtamp plugins build`, and give it to trtexec "
            "with --staticPlugins."
        )
        return Plugins(given, True, notes=(note,))
    if target and library.tensorrt.split(".")[0] != target.version.split(".")[0]:
        raise InputError(
            f"The headers are TensorRT {library.tensorrt}'s, and {target.version} is installed. Name its own with "
            "--include."
        )
    return Plugins(given, True, library)
