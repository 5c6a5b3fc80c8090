"""`trtamp.export_triton`: an output folder as one model of a Triton repository."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from trtamp import serving
from trtamp.artifacts.manifest import ENGINE, MANIFEST, MODEL, REPORT, WEIGHTS, Manifest
from trtamp.artifacts.triton_receipt import Receipt
from trtamp.config import configurable
from trtamp.errors import InputError, listed
from trtamp.files import PathLike, digest_of, reading, replacing
from trtamp.reporting.commands import trtexec_line
from trtamp.runtime.plugin_library import plugin_paths
from trtamp.serving.batching import why_not_joined
from trtamp.serving.bundle import Bundle, tensor_specs
from trtamp.serving.engine import MOST_CONTEXTS, Engine
from trtamp.serving.io_spec import IoSpec
from trtamp.serving.triton_config import TritonModel, config_text, largest_batch, needs_python

CONFIG, RECEIPT = "config.pbtxt", "trtamp.json"
_BUILT_IN_PLACE = ("1/model.plan", *(f"1/model/{each}" for each in (ENGINE, MANIFEST, REPORT)))
MOST_DELAY_US = 60_000_000
_NAME = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}"


@configurable()
def export_triton(
    path: PathLike,
    output: PathLike,
    *,
    name: str | None = None,
    simulate: bool = False,
    instances: int | None = None,
    max_batch: int | None = None,
    queue_delay_us: int = 100,
    plugin_libraries: Iterable[PathLike] = (),
    ort_libraries: Iterable[PathLike] = (),
) -> dict[str, Any]:
    """Write the model `output`/`name`, and leave the repository's other models alone. It needs no GPU.

    Returns what was chosen, and the `command` that starts Triton on the repository. If the folder has no engine yet,
    `build` is the command that makes one in place.
    """
    bundle, ort_libraries = Bundle.open(path), plugin_paths(ort_libraries)
    manifest = _servable(bundle)
    built, io_spec = None if simulate else manifest.engine, IoSpec(*tensor_specs(manifest), manifest.profiles)
    name = re.sub(r"^[^\w]|[^\w.-]", "_", bundle.folder.resolve().name, flags=re.ASCII) if name is None else name
    instances = (1 if simulate else 2) if instances is None else instances
    _check_options(name, instances, queue_delay_us)
    target = Path(output) / name
    libraries = list(map(Path, ort_libraries)) if simulate else bundle.plugins(plugin_libraries, manifest.build.plugins)
    _check_destination(target, [bundle.folder, *libraries])
    unbuilt = not (simulate or built)
    runtime = None if simulate else built.backend if built else manifest.build.backend or "tensorrt"
    obstacle = needs_python(io_spec) if runtime == "tensorrt" else None
    backend = "tensorrt" if runtime == "tensorrt" and not obstacle else "python"
    served = (
        [ENGINE]
        if built
        else [each for each in manifest.files if each in (MODEL, WEIGHTS) or (unbuilt and backend == "python")]
    )
    for each in served:
        bundle.verify(each)

    notes = [f"{obstacle}, so the Python backend serves it."] if obstacle else []
    with contextlib.ExitStack() as stack:
        try:
            simulator = stack.enter_context(Engine(bundle.folder, simulate=True, ort_libraries=ort_libraries))
        except InputError:
            if simulate:
                raise
            simulator = None
        batch, reason = _batch_limit(io_spec, manifest, max_batch)
        warm_up = _takes_zeros(io_spec, simulator)
    notes += [f"Triton will not join requests, because {reason}."] if reason else []
    notes += [] if warm_up else ["There is no warm-up, because the model may not take zeros."]

    config = config_text(TritonModel(name, io_spec, backend, simulate, instances, batch, queue_delay_us, warm_up))
    files = {f"1/libraries/{each.name}": each for each in libraries}
    if len(files) < len(set(libraries)):
        raise InputError("Two of the libraries have the same file name. Rename one.")
    if backend == "tensorrt":
        files |= {"1/model.plan" if built else f"1/source/{each}": bundle.folder / each for each in served}
    else:
        files["1/model.py"] = Path(serving.__file__).with_name("triton_model.py")
        files |= {f"1/model/{each}": bundle.folder / each for each in (*served, MANIFEST)}
    _write(target, config, files, unbuilt)

    command = ["tritonserver", f"--model-repository={os.path.abspath(output)}"]
    if backend == "tensorrt":
        stored = [os.path.abspath(target / each) for each in files if each.startswith("1/libraries/")]
        command += [f"--backend-config=tensorrt,plugins={';'.join(stored)}"] if stored else []
        compatible = (built or manifest.build).version_compatible
        command += ["--backend-config=tensorrt,version-compatible=true"] if compatible else []
        later = " or a later one of that major version" if compatible else ""
        notes.append(
            f"Use a Triton release that has TensorRT {built.version}{later}."
            if built
            else "Build it with the trtexec of Triton's own container, on the GPU that will serve it."
        )
    else:
        notes.append(f"Install trtamp{'' if simulate else ' and its `pycuda` extra'} in Triton's Python.")
    return {
        "output": str(target),
        "name": name,
        "backend": backend,
        "simulated": simulate,
        "instances": instances,
        "max_batch_size": batch,
        "build": _build_command(manifest, Path(os.path.abspath(target)), backend, libraries) if unbuilt else None,
        "command": shlex.join(command),
        "notes": notes,
    }


def _build_command(manifest: Manifest, target: Path, backend: str, libraries: Iterable[Path]) -> str:
    start = f"cd {shlex.quote(str(target / '1'))} && "
    if backend == "tensorrt":
        return start + trtexec_line(manifest, f"source/{MODEL}", "model.plan", "libraries")
    return start + shlex.join(
        ["trtamp", "build", "model", *(f"--plugin-library=libraries/{each.name}" for each in libraries)]
    )


def _servable(bundle: Bundle) -> Manifest:
    if bundle.manifest is None:
        raise InputError(f"'{bundle.path}' has no {MANIFEST} to read shapes from. Give a folder that trtamp wrote.")
    if bundle.manifest.failure:
        raise InputError(f"'{bundle.path}' holds a result that failed. Compile it until it passes, and export that.")
    return bundle.manifest


def _check_options(name: str, instances: int, queue_delay_us: int) -> None:
    if not re.fullmatch(_NAME, name):
        raise InputError(f"{name!r} cannot name a Triton model. Give --name with letters, digits, '_', '-' and '.'.")
    if not 1 <= instances <= MOST_CONTEXTS:
        raise InputError(f"--instances is {instances}. Give a number from 1 to {MOST_CONTEXTS}.")
    if not 0 <= queue_delay_us <= MOST_DELAY_US:
        raise InputError(f"--queue-delay-us is {queue_delay_us}. Give a number from 0 to {MOST_DELAY_US:,}.")


def _batch_limit(io_spec: IoSpec, manifest: Manifest, wanted: int | None) -> tuple[int, str | None]:
    """Joined requests come from different clients, so they are joined only where none can change another's answer."""
    if wanted == 0:
        return 0, None
    most, reason = largest_batch(io_spec)
    if most and (reason := why_not_joined(manifest, vouched=wanted is not None)) and manifest.batching is None:
        reason += "; compile it again with --data, or give --max-batch if they do not"
    if wanted is None:
        return 0 if reason else most, reason
    if reason:
        raise InputError(f"Requests for this model cannot be joined, because {reason}. Drop --max-batch.")
    if not 0 < wanted <= most:
        raise InputError(f"--max-batch is {wanted}. Give a number from 0 to {most}, which the engine was built for.")
    return wanted, None


def _takes_zeros(io_spec: IoSpec, simulator: Engine | None) -> bool:
    """Triton does not load a model whose warm-up fails. An integer input of a fixed size may set a shape."""
    fixed = (spec for name, spec in io_spec.inputs.items() if not any(name in each for each in io_spec.profiles))
    if simulator is None or any(spec.dtype.kind == "i" and len(spec.shape or ()) < 2 for spec in fixed):
        return False
    try:
        for index in range(max(1, len(io_spec.profiles))):
            simulator.infer(simulator.example(index))
    except InputError:
        return False
    return True


def _check_destination(target: Path, inputs: Iterable[Path]) -> None:
    if inside := [each for each in inputs if each.resolve().is_relative_to(target.resolve())]:
        raise InputError(f"Writing '{target}' would delete '{inside[0]}'. Choose another -o or --name.")
    if (target.parent / MANIFEST).exists():
        raise InputError(f"'{target.parent}' is an output folder, not a repository. Choose another with -o.")
    if target.exists() and not target.is_dir():
        raise InputError(f"'{target}' is a file. Choose another -o or --name.")
    with reading(target, "repository"):
        receipt = Receipt.load(target / RECEIPT) if (target / RECEIPT).exists() else Receipt(files={})
        written = receipt.files
        found = {each.relative_to(target).as_posix(): each for each in target.rglob("*") if not each.is_dir()}
        foreign = sorted(
            name
            for name, file in found.items()
            if name not in (RECEIPT, *receipt.built_later) and "__pycache__" not in name.split("/")
            if name not in written or digest_of(file) != written[name]
        )
    if foreign:
        raise InputError(
            f"'{target}' holds {listed(foreign)}, which trtamp did not write or someone has edited. Move that away, "
            "or choose another --name."
        )


def _write(target: Path, config: str, files: Mapping[str, Path], unbuilt: bool) -> None:
    with replacing(target) as draft:
        for name, source in files.items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, draft / name)
        (draft / CONFIG).write_text(config, encoding="ascii")
        receipt = Receipt(files={name: digest_of(draft / name) for name in (CONFIG, *files)})
        receipt = receipt.replace(built_later=_BUILT_IN_PLACE if unbuilt else ())
        (draft / RECEIPT).write_text(receipt.dumps(), encoding="utf-8")
