"""Whether a compile or build keeps its plugin nodes."""

from __future__ import annotations

import shutil
from pathlib import Path

from trtamp.artifacts.manifest import PLUGIN_LIBRARY
from trtamp.errors import InputError, MachineError
from trtamp.files import PathLike, writing
from trtamp.progress import Progress
from trtamp.runtime.plugin_library import PluginLibrary, build_library
from trtamp.runtime.targets import Target


class Plugins:
    """The answer to `--plugins`, found before any other work."""

    def __init__(
        self, wanted: bool, include: PathLike | None, target: Target | None, backend: str | None, progress: Progress
    ) -> None:
        self.kept = wanted and (target.backend if target else backend) != "rtx"
        self.notes: list[str] = []
        self._library: PluginLibrary | None = None
        if include is not None and not wanted:
            raise InputError("--include is for the plugin library. Add --plugins, or drop it.")
        if wanted and not self.kept:
            self.notes.append(
                "TensorRT-RTX aborts on plugin nodes, so they are standard operators with the same results."
            )
        if not self.kept:
            return
        try:
            with progress.stage("compile plugins"):
                self._library = build_library(include, ())
        except MachineError:
            if target or include is not None:
                raise
            self.notes.append(
                "Plugin nodes need their library. On the target, run `trtamp plugins build`, and give it to trtexec "
                "with --staticPlugins."
            )
        if target and self._library and self._library.tensorrt.split(".")[0] != target.version.split(".")[0]:
            raise InputError(
                f"The headers are TensorRT {self._library.tensorrt}'s, and {target.version} is installed. Name its "
                "own with --include."
            )

    def place_in(self, folder: Path) -> list[str]:
        """Copy the library beside the engine. Returns what the builder must load."""
        if self._library is None:
            return []
        with writing(folder / PLUGIN_LIBRARY):
            return [str(shutil.copyfile(self._library.path, folder / PLUGIN_LIBRARY))]
