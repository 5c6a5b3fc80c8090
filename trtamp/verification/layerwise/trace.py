"""Runs both models with their paired tensors exposed, a bounded stretch of them at a time.

The candidate runs twice: freely, which shows each tensor's total error, and with every layer fed FP32's tensors, which
shows the error that the layer itself adds.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from trtamp.data.batch_layout import Feed
from trtamp.graph.model import Builder, Model
from trtamp.graph.op_table import Trait, has
from trtamp.graph.ort_session import RunError, Session
from trtamp.graph.subgraph import excerpt
from trtamp.numerics import FP32, MASK_FLOOR, MASKED, NARROW, amp_cast
from trtamp.parallel import in_parallel
from trtamp.progress import Advance
from trtamp.verification.emulate import emulate_in_fp32, reference_model
from trtamp.verification.layerwise.match_tensors import Pairing
from trtamp.verification.layerwise.tensor_stats import Census, Difference

WINDOW_BYTES = 2**28
"""Of exposed tensors in each of the three runs."""
FEW_TENSORS = 96
"""So many are exposed at once without first finding their sizes."""

_LOUD = 0.05


@dataclass
class Trace:
    fp32: Census = field(default_factory=Census)
    candidate: Census = field(default_factory=Census)
    total: Difference = field(default_factory=Difference)
    own: Difference = field(default_factory=Difference)


class Tap:
    """Gives some tensors of an all-FP32 model by name."""

    def __init__(self, model: Model, names: Sequence[str], stops: Mapping[str, str] | tuple[()] = ()) -> None:
        self._names = list(dict.fromkeys(names))
        part, self.inputs = excerpt(model, self._names, stops)
        own = {each.name for each in model.inputs}  # ONNX Runtime needs their shapes to expand some operators
        for variable in (each for each in (*part.inputs, *part.outputs) if each.name not in own):
            variable.shape = None  # exporters' annotations are often stale
        self._session = Session(part, optimize=False) if self._names else None

    def __call__(self, arrays: Mapping[str, np.ndarray]) -> Feed:
        feed = {name: arrays[origin] for name, origin in self.inputs.items()}
        return dict(zip(self._names, self._session.run(feed) if self._session else (), strict=True))


class Tracer:
    def __init__(self, pairing: Pairing, feeds: Sequence[Feed]) -> None:
        self.feeds = [{name: amp_cast(each, FP32) for name, each in feed.items()} for feed in feeds]
        self.exact = reference_model(pairing.reference)
        self.rounded = emulate_in_fp32(pairing.candidate, every_tensor=True)
        ours, theirs = self.exact.tensors(), self.rounded.tensors()
        twins = {name: twin for name, twin in pairing.twins.items() if name in ours and twin in theirs}
        self.pairing = Pairing(pairing.reference, pairing.candidate, twins)

    @property
    def _largest(self) -> Feed:
        return max(self.feeds, key=lambda feed: sum(each.size for each in feed.values()))

    @cached_property
    def _shapes(self) -> dict[str, tuple[int, ...]]:
        return _shapes(self.exact, list(self.pairing.twins), self._largest)

    def drop_strangers(self) -> None:
        """Unpair tensors that share only a name: those with another shape, or a difference that a later node undoes."""
        twins, ours = self.pairing.twins, self._shapes
        try:
            theirs = _shapes(self.rounded, list(twins.values()), self._for_candidate(self._largest))
        except RunError:  # its own run shows where
            theirs = {twin: ours[name] for name, twin in twins.items()}
        self.pairing = self.pairing.without(name for name, twin in twins.items() if ours[name] != theirs[twin])
        loud = self._loud(list(self.pairing.twins))
        readers: dict[str, list[str]] = {}
        for name in self.pairing.twins if loud else ():
            for earlier in self.pairing.before(name):
                readers.setdefault(earlier, []).append(name)
        # A factor passes unseen through a Relu or the like, and shows again where it is undone.
        carriers = dict(loud)
        for name in self.pairing.twins:
            if name in carriers:
                passing = (each for each in readers.get(name, ()) if has(self.pairing.node(each), Trait.LINEAR))
                carriers |= dict.fromkeys(passing)
        inner: list[str] = []
        for name in (name for name in reversed(self.pairing.twins) if name in carriers):
            inner += [name] if any(each in loud or each in inner for each in readers.get(name, ())) else []
        if not inner:
            return
        ends = {each for name in inner for each in readers[name]}
        faulty = self._loud([name for name in self.pairing.twins if name in ends or name in inner], unforced=inner)
        undone: set[str] = set()
        for name in inner:
            if name in faulty and all(
                each in undone or (each in loud and each not in faulty) for each in readers[name]
            ):
                undone.add(name)
        self.pairing = self.pairing.without(undone)

    def _loud(self, names: list[str], unforced: Sequence[str] = ()) -> dict[str, None]:
        traces = self._trace(names, self.feeds[:1], total=False, own=True, contents=False, unforced=unforced)
        return dict.fromkeys(name for name, each in traces.items() if _LOUD < each.own.noise < math.inf)

    def trace(self, advance: Advance) -> dict[str, Trace]:
        return self._trace(list(self.pairing.twins), self.feeds, total=True, own=True, contents=True, advance=advance)

    def totals(self, names: list[str]) -> dict[str, float]:
        """The error in these tensors, as a share of their signal, and nothing else."""
        traces = self._trace(names, self.feeds, total=True, own=False, contents=False)
        return {name: each.total.noise for name, each in traces.items()}

    def forced(
        self, names: Sequence[str], inner: Sequence[str] = (), unforced: Sequence[str] = ()
    ) -> Iterator[tuple[Feed, Feed, Feed]]:
        """For each feed: FP32's tensors, what the candidate's layers get of them, and what they make.

        `inner` names tensors of the candidate to give as well. Those in `unforced` keep the candidate's values.
        """
        pairing = self.pairing
        layers = Tap(
            self.rounded, [*(pairing.twins[name] for name in names), *inner], pairing.without(unforced).originals
        )
        needed = [pairing.originals[twin] for twin in layers.inputs.values() if twin in pairing.originals]
        reference = Tap(self.exact, [*names, *needed])
        for feed in self.feeds:
            exact = reference(feed)
            given = self._for_candidate(feed | {pairing.twins[name]: exact[name] for name in needed})
            yield exact, given, layers(given)

    def _trace(
        self,
        names: list[str],
        feeds: Sequence[Feed],
        *,
        total: bool,
        own: bool,
        contents: bool,
        unforced: Sequence[str] = (),
        advance: Advance = lambda count: None,
    ) -> dict[str, Trace]:
        traces, twins = {name: Trace() for name in names}, self.pairing.twins
        for window in self._windows(names) if own or len(names) > FEW_TENSORS else [names]:
            free = Tap(self.rounded, [twins[name] for name in window] if total else ())
            reference = None if own else Tap(self.exact, window)
            runs = ((reference(feed), {}, {}) for feed in feeds) if reference else self.forced(window, (), unforced)
            for feed, (exact, given, alone) in zip(feeds, runs, strict=False):
                rounded = free(self._for_candidate(feed))
                work = [
                    (traces[name], exact[name], rounded.get(twins[name]), alone.get(twins[name])) for name in window
                ]
                for _ in in_parallel(lambda each: _add(*each, contents), work):
                    pass
                del work, exact, given, alone, rounded  # before the next run makes as much again
            advance(len(window))
        return traces

    def _windows(self, names: list[str]) -> Iterator[list[str]]:
        window, size = [], 0
        for name in names:
            window.append(name)
            size += 4 * math.prod(self._shapes[name])
            if size >= WINDOW_BYTES:
                yield window
                window, size = [], 0
        if window:
            yield window

    def _for_candidate(self, arrays: Feed) -> Feed:
        """Rounded to the types in which the candidate holds them."""
        tensors, given = self.pairing.candidate_tensors, {}
        for name, array in arrays.items():
            if name in tensors and tensors[name].dtype in NARROW and array.min(initial=0) <= MASKED:
                array = np.where(array <= MASKED, np.float32(MASK_FLOOR), array)
            if name in tensors and array.dtype != tensors[name].dtype:
                with np.errstate(over="ignore", invalid="ignore"):
                    array = amp_cast(array.astype(tensors[name].dtype), FP32)
            given[name] = array
        return given


def _add(trace: Trace, exact: np.ndarray, free: np.ndarray | None, alone: np.ndarray | None, contents: bool) -> None:
    for difference, array in ((trace.total, free), (trace.own, alone)):
        if array is not None:
            difference.add(exact, array)
    if contents and free is not None:
        trace.fp32.add(exact)
        trace.candidate.add(free)


def _shapes(source: Model, names: list[str], feed: Feed) -> dict[str, tuple[int, ...]]:
    model = source.copy()
    tensors, builder = model.tensors(), Builder(model)
    shapes = [builder.add("Shape", [tensors[name]], builder.variable("shape", np.dtype(np.int64))) for name in names]
    model.graph.nodes += builder.take()
    found = Tap(model, [each.name for each in shapes])(feed)
    return {name: tuple(found[each.name].tolist()) for name, each in zip(names, shapes, strict=True)}
