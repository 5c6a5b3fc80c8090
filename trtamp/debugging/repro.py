"""Writes one layer of both models, with its real inputs, as a small case to look at or to report."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from trtamp.errors import InputError
from trtamp.files import PathLike, replacing, writing
from trtamp.graph.exporter import save_model
from trtamp.graph.model import Builder, Model, redirect
from trtamp.graph.subgraph import excerpt
from trtamp.numerics import FP32, amp_cast
from trtamp.verification.layerwise.trace import Tap, Tracer

SOURCE, CANDIDATE, INPUTS = "source.onnx", "candidate.onnx", "inputs.npz"


def check_reproduction_folder(folder: PathLike, inputs: tuple[Path, ...]) -> None:
    path = Path(folder).resolve()
    with writing(folder):
        names = {each.name for each in path.iterdir()} if path.exists() else set()
    if names not in (set(), {SOURCE, CANDIDATE, INPUTS}) or any(each.is_relative_to(path) for each in inputs):
        raise InputError(f"'{folder}' holds other files than an earlier reproduction. Choose another --reproduce.")


def write_reproduction(tracer: Tracer, name: str, folder: PathLike) -> None:
    """Both models take FP32's tensors under the same names, so that `compare` and Polygraphy accept the pair."""
    pairing = tracer.pairing
    ours, our_origins = excerpt(pairing.reference, [name], pairing.twins)
    theirs, their_origins = excerpt(pairing.candidate, [pairing.twins[name]], pairing.originals)
    their_origins = {given: pairing.originals.get(twin, twin) for given, twin in their_origins.items()}
    needed = list(dict.fromkeys([*our_origins.values(), *their_origins.values()]))
    tap = Tap(tracer.exact, [each for each in (*needed, name) if each in pairing.twins])
    errors = [(alone[pairing.twins[name]], exact[name]) for exact, _, alone in tracer.forced([name])]
    with np.errstate(all="ignore"):
        sizes = [np.abs(a - b).max(initial=0) if a.shape == b.shape else np.inf for a, b in errors]
    feed = tracer.feeds[int(np.argmax(sizes))]  # NaN counts as the largest
    found = feed | tap(feed)
    arrays = {f"input{index}": found[each] for index, each in enumerate(needed)}
    for model, origins in ((ours, our_origins), (theirs, their_origins)):
        _give_interface(
            model, {given: f"input{needed.index(each)}" for given, each in origins.items()}, arrays, found[name]
        )
    with replacing(folder) as draft:
        draft.mkdir()
        save_model(ours, draft / SOURCE)
        save_model(theirs, draft / CANDIDATE)
        np.savez(draft / INPUTS, allow_pickle=False, **arrays)


def _give_interface(model: Model, names: dict[str, str], arrays: dict[str, np.ndarray], result: np.ndarray) -> None:
    for tensor in model.tensors().values():
        tensor.name = (
            f"{tensor.name}/inner" if tensor.name in (*arrays, "output") and tensor.name not in names else tensor.name
        )
    builder = Builder(model)
    inputs = {name: builder.variable(name, each.dtype, list(each.shape)) for name, each in arrays.items()}
    for old in model.inputs:
        new = inputs[names[old.name]]
        redirect(
            old, new if new.dtype == old.dtype else builder.cast(new, builder.variable(f"{new.name}/cast", old.dtype))
        )
    before = builder.take()
    output = builder.cast(
        model.outputs[0], builder.variable("output", amp_cast(result, FP32).dtype, list(result.shape))
    )
    model.graph.nodes = [*before, *model.graph.nodes, *builder.take()]
    model.graph.inputs, model.graph.outputs = list(inputs.values()), [output]
