"""The model.py of a Triton Python backend. It serves the output folder `model`, which lies beside it.

Tensors cross by DLPack, since some Triton builds misread the arrays of NumPy 2.
"""

from __future__ import annotations

import ctypes
import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as triton  # type: ignore[import-not-found]

import trtamp

Arrays = dict[str, np.ndarray]

_TAKEN = b"used_dltensor"
_rename = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(("PyCapsule_SetName", ctypes.pythonapi))


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        config = json.loads(args["model_config"])
        simulate = config["parameters"]["simulate"]["string_value"] == "true"
        if not simulate and args["model_instance_kind"] != "GPU":
            raise trtamp.MachineError("The engine needs a KIND_GPU instance. For the CPU, export with --simulate.")
        folder = Path(__file__).with_name("model")
        libraries = sorted(Path(__file__).with_name("libraries").glob("*"))
        self.engine = trtamp.Engine(
            folder,
            simulate=simulate,
            contexts=1,  # Triton gives an instance one batch at a time
            device=int(args["model_instance_device_id"]),
            plugin_libraries=libraries,
            ort_libraries=libraries,
        )
        self.batches = config["max_batch_size"] > 0
        self.inputs = self.engine.inputs

    def execute(self, requests: list[Any]) -> list[Any]:
        feeds = [self._feed(request) for request in requests]
        alike = defaultdict(list)
        for index, feed in enumerate(feeds):
            alike[tuple(each.shape[1:] for each in feed.values()) if self.batches else index].append(index)
        responses: dict[int, Any] = {}
        for indices in alike.values():
            responses.update(zip(indices, self._respond([feeds[index] for index in indices]), strict=True))
        return [responses[index] for index in range(len(requests))]

    def finalize(self) -> None:
        self.engine.close()

    def _feed(self, request: Any) -> Arrays:
        feed = {}
        for name, spec in self.inputs.items():
            array = np.from_dlpack(triton.get_input_tensor_by_name(request, name))
            feed[name] = array.reshape(()) if spec.shape == () else array  # Triton has no scalars
        return feed

    def _respond(self, feeds: list[Arrays]) -> list[Any]:
        try:
            if len(feeds) == 1:
                return [_response(self.engine.infer(feeds[0]))]
            outputs = self.engine.infer({name: np.concatenate([feed[name] for feed in feeds]) for name in self.inputs})
        except trtamp.TrtampError as error:
            if len(feeds) > 1:  # a bad request fails alone
                return [self._respond([feed])[0] for feed in feeds]
            code = triton.TritonError.INVALID_ARG if isinstance(error, ValueError) else triton.TritonError.INTERNAL
            return [triton.InferenceResponse(output_tensors=[], error=triton.TritonError(str(error), code))]
        ends = np.cumsum([len(next(iter(feed.values()))) for feed in feeds]).tolist()
        return [
            _response({name: array[start:end] for name, array in outputs.items()})
            for start, end in zip([0, *ends], ends, strict=False)
        ]


def _response(outputs: Arrays) -> Any:
    return triton.InferenceResponse(output_tensors=[_tensor(name, array) for name, array in outputs.items()])


def _tensor(name: str, array: np.ndarray) -> Any:
    if not array.size:  # Triton takes the strides of an empty array for gaps
        return triton.Tensor(name, array)
    capsule = np.ascontiguousarray(array).__dlpack__()
    tensor = triton.Tensor.from_dlpack(name, capsule)
    _rename(capsule, _TAKEN)  # Triton marks it with another name, for which NumPy logs an error each time
    return tensor
