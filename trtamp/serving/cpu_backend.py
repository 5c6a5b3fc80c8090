"""Runs an output folder's typed ONNX model on the CPU, with the engine's rounding, behind the engine's checks."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from trtamp.artifacts.manifest import WEIGHTS
from trtamp.errors import InputError, listed
from trtamp.files import PathLike
from trtamp.graph.load import load_model
from trtamp.graph.model import Model
from trtamp.graph.ort_session import Session
from trtamp.numerics import NARROW, amp_cast
from trtamp.parallel import core_count
from trtamp.runtime.stream_slot import Request
from trtamp.serving.backend import Backend
from trtamp.serving.bundle import Bundle, tensor_spec, tensor_specs
from trtamp.serving.io_spec import IoSpec
from trtamp.verification.emulate import NOT_AS_DECLARED, as_fp32, emulate_in_fp32


class _Simulator:
    def __init__(self, model: Model, io_spec: IoSpec, callers: int) -> None:
        self._session = Session(emulate_in_fp32(model), callers)
        self._inputs, self._outputs = list(io_spec.inputs), list(io_spec.outputs)
        self._as_fp32 = [name for name, spec in io_spec.inputs.items() if spec.dtype in NOT_AS_DECLARED]
        self._as_declared = [
            (index, dtype) for index, (dtype, _) in enumerate(io_spec.outputs.values()) if dtype in NOT_AS_DECLARED
        ]

    def run(self, request: Request, transfers: bool = True) -> list[np.ndarray]:
        if request.on_device:
            raise InputError("An input is on a GPU, and the simulator runs on the CPU. Give NumPy arrays.")
        feed: dict[str, np.ndarray] = dict(zip(self._inputs, request.arrays, strict=True))  # type: ignore[arg-type]
        for name in self._as_fp32:
            feed[name] = as_fp32(feed[name])
        results = self._session.run(feed, self._outputs)
        for index, dtype in self._as_declared:
            results[index] = amp_cast(results[index], dtype) if dtype in NARROW else results[index].astype(dtype)
        return results


def open_simulator(bundle: Bundle, contexts: int | None, ort_libraries: Iterable[PathLike]) -> Backend:
    """By default, each call may use every core. A number of `contexts` divides the cores among that many calls."""
    path = bundle.model_file()
    whole = not (bundle.manifest and WEIGHTS in bundle.manifest.files)
    bundle.verify(WEIGHTS)
    try:
        model = load_model(path, ort_libraries)
    except InputError:
        bundle.verify(path.name)
        raise
    bundle.verify(path.name, model.digest if whole else None)
    if model.opaque:
        raise InputError(
            f"The simulator has no implementation of {listed(sorted(model.opaque))}. Give its ONNX Runtime library "
            "with "
            "--ort-library (ort_libraries in Python), or run the engine on a GPU."
        )
    if bundle.manifest:
        profiles, values = bundle.manifest.profiles, bundle.built.shape_values if bundle.built else {}
        io_spec = IoSpec(*tensor_specs(bundle.manifest), profiles, [values] * max(1, len(profiles)))
    else:
        inputs, outputs = (
            {each.name: tensor_spec(each.name, each.dtype, each.shape) for each in side}
            for side in (model.inputs, model.outputs)
        )
        io_spec = IoSpec(inputs, outputs, ())
    runners = [_Simulator(model, io_spec, contexts or 1)] * (contexts or core_count())
    return Backend("the CPU simulator", io_spec, runners, list(io_spec.outputs), runners.clear)
