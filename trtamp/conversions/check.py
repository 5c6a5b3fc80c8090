"""Runs conversions in order, and holds those that keep values to it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from trtamp.conversions.conversion import Case, Conversion, Step
from trtamp.errors import InputError, one_line
from trtamp.graph.model import Model
from trtamp.graph.shape_inference import infer_types
from trtamp.progress import Progress
from trtamp.verification.simulator import SimulatorRunner

RELATIVE, ABSOLUTE = 6e-4, 5e-4
_ROUNDING = 1e-5  # of an output's peak: what FP32 itself loses when sums are reordered

Feeds = Sequence[Mapping[str, np.ndarray]]


class _Inexact(Exception):
    pass


def apply(
    model: Model, conversions: Iterable[Conversion], feeds: Feeds, progress: Progress
) -> tuple[Model, list[Step]]:
    """`model` is not changed. With no `feeds`, nothing is checked."""
    steps, cases = [], [Case(feed, {}) for feed in feeds]
    for conversion in conversions:
        with progress.stage(conversion.name):
            trial = _Trial(model, conversion, cases)
            steps.append(trial.run())
            model, cases = trial.model, trial.cases
    return model, steps


class _Trial:
    def __init__(self, model: Model, conversion: Conversion, cases: list[Case]) -> None:
        self.model, self.conversion, self.cases = model, conversion, cases
        self.step = Step(name=conversion.name, changes=0)

    def run(self) -> Step:
        operator = self.conversion.operator
        self._attempt([node.name for node in self.model.nodes() if node.kind == operator])
        return self.step

    def _attempt(self, names: list[str]) -> None:
        """Convert these nodes. If that is inexact, halve them until those at fault are alone."""
        conversion, changed = self.conversion, self.model.copy()
        spare = {node.name for node in changed.nodes() if node.kind == conversion.operator}.difference(names)
        count = conversion.edit(changed, spare) if conversion.operator else conversion.edit(changed)
        if count == 0:
            return
        _restore_order(changed)
        infer_types(changed)
        try:
            self.cases, error = self._checked(changed)
        except _Inexact as cause:
            if conversion.adapt:
                raise InputError(
                    f"Cannot {conversion.name}: {cause}. Export the model with the interface that you want."
                ) from None
            if len(names) > 1:
                self._attempt(names[: len(names) // 2])
                self._attempt(names[len(names) // 2 :])
            else:
                what = repr(names[0]) if names else "all of it"
                self.step = self.step.replace(declined=(*self.step.declined, f"{what}: {cause}"))
            return
        total = (self.step.changes or 0) + count if isinstance(count, int) else None
        self.model, self.step = changed, self.step.replace(changes=total, largest_error=error)

    def _checked(self, changed: Model) -> tuple[list[Case], float | None]:
        """The cases for the new model, and its largest error. They keep the first outputs, so errors cannot pile up."""
        adapt, miniature = self.conversion.adapt, self.conversion.miniature
        if not self.conversion.keeps_values or not self.cases:
            return [Case(case.feed, {}) for case in self.cases], None
        if not self.cases[0].outputs:
            found = _outputs(self.model, self.cases)
            self.cases = [Case(case.feed, outputs) for case, outputs in zip(self.cases, found, strict=True)]
        cases = adapt(self.model, changed, self.cases) if adapt else self.cases
        if not cases:
            return [], _Trial(self.model, miniature, self.cases).run().largest_error if miniature else None
        try:
            results = _outputs(changed, cases)
        except InputError as error:
            raise _Inexact(f"the result does not run ({one_line(error.__cause__ or error, 300)})") from error
        errors = [
            _error(name, expected, actual.get(name))
            for case, actual in zip(cases, results, strict=True)
            for name, expected in case.outputs.items()
        ]
        cases = [Case(case.feed, {**actual, **case.outputs}) for case, actual in zip(cases, results, strict=True)]
        return cases, max(errors, default=None)


def _restore_order(model: Model) -> None:
    """A user's pass may put its new nodes anywhere, and leave the old ones unused."""
    model.graph.cleanup()
    places = {node: index for index, node in enumerate(model.nodes())}
    if any(places[maker] > index for node, index in places.items() for each in node.inputs for maker in each.inputs):
        model.graph.toposort()


def _outputs(model: Model, cases: Sequence[Case]) -> list[dict[str, np.ndarray]]:
    seeded = model.copy()
    for node in (node for node in seeded.nodes() if node.kind == "Dropout"):
        node.attrs.setdefault("seed", 0)  # a training graph must drop the same values each time
    with SimulatorRunner(seeded, rounding=False) as runner:
        return [runner.infer(dict(case.feed), check_inputs=False) for case in cases]


def _error(name: str, expected: np.ndarray, actual: np.ndarray | None) -> float:
    if actual is None or actual.shape != expected.shape:
        found = "missing" if actual is None else list(actual.shape)
        raise _Inexact(f"the output {name!r} would be {found}, not {list(expected.shape)}")
    if expected.dtype.kind != "f":
        if not np.array_equal(actual, expected):
            raise _Inexact(f"the output {name!r} would change")
        return 0.0
    finite = np.isfinite(expected)
    peak, error = (float(np.abs(each).max(initial=0)) for each in (expected[finite], actual[finite] - expected[finite]))
    slack = min(max(ABSOLUTE, _ROUNDING * peak), ABSOLUTE * peak)  # small outputs get no free pass
    if not np.allclose(actual, expected, RELATIVE, slack, equal_nan=True):
        raise _Inexact(f"the output {name!r} would change by {error:.2g}")
    return error
