"""Groups a graph's steps into the kernels that TensorRT would launch, and counts each one's work."""

from __future__ import annotations

import enum
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from trtamp.graph.concrete_shapes import ConcreteShapes
from trtamp.graph.model import Model
from trtamp.numerics import EIGHT_BIT, FLOAT_NAMES
from trtamp.speed.formats import BITS, FP4_BITS, FP16_NODE, Formats
from trtamp.speed.habits import Habits, why_attention_splits
from trtamp.speed.steps import Operand, Role, Step, steps_of


class Unit(enum.IntEnum):
    """What does a kernel's arithmetic."""

    FP32 = enum.auto()
    FP16 = enum.auto()
    FP16_WITH_FP32_SUMS = enum.auto()
    INT8 = enum.auto()
    FP8 = enum.auto()
    FP4 = enum.auto()
    DEPTHWISE = enum.auto()
    """No tensor core can share a Conv's inputs between outputs, when each group has only a few."""


class Work(NamedTuple):
    launches: int = 0
    bytes: float = 0.0
    macs: float = 0.0
    unit: Unit = Unit.FP32
    outputs: float = 0.0
    """Of its Conv or gemm. Few outputs leave most of a GPU idle."""
    is_conv: bool = False
    scores: float = 0.0
    """Of its attention."""
    pointwise: float = 0.0
    """Operations on single values."""
    spilled: float = 0.0
    """The bytes that one more kernel would move, if the target did not fuse an 8-bit epilogue."""
    converted: float = 0.0
    """Those of `bytes` that only a change of type causes."""


@dataclass(eq=False)
class Kernel:
    steps: list[Step]
    reads: list[Operand] = field(default_factory=list)
    """What other kernels make."""

    @property
    def first(self) -> Step:
        return self.steps[0]


_UNITS = {"fp32": Unit.FP32, "bf16": Unit.FP16_WITH_FP32_SUMS, "int8": Unit.INT8, "fp8": Unit.FP8, "nvfp4": Unit.FP4}
_NARROW_GROUP = 8


class Schedule:
    """Which steps share a kernel does not depend on their types, so one schedule prices any plan."""

    def __init__(self, model: Model, shapes: ConcreteShapes, habits: Habits) -> None:
        self.habits = habits
        steps, self.inputs, self.outputs = steps_of(model, shapes, habits)
        floats = (each.name for each in model.inputs if each.dtype in FLOAT_NAMES)
        entries = [Step(name, "Input", Role.POINTWISE, [], [], {name: (self.inputs[name][0], None)}) for name in floats]
        self.kernels = _grouped([*entries, *steps], self.outputs, habits)
        self._makers = {
            name: (kernel, step) for kernel in self.kernels for step in kernel.steps for name in step.writes
        }
        self._readers: dict[str, list[tuple[Kernel, Operand]]] = defaultdict(list)
        self._homes: dict[str, Kernel] = {}
        self._passing = {step.node: step for step in steps if step.keeps_values}
        self._operands: dict[str, list[Operand]] = defaultdict(list)
        self._uses: dict[str, list[Operand]] = defaultdict(list)
        for each in (each for step in steps for each in step.reads):
            self._operands[each.node].append(each)
            self._uses[each.tensor].append(each)
        for kernel in self.kernels:
            operands = [each for step in kernel.steps for each in step.reads]
            kernel.reads = [each for each in operands if self.maker_of(each.tensor) is not kernel]
            self._homes |= dict.fromkeys(
                [each.node for each in operands] + [each.node for each in kernel.steps], kernel
            )
            for each in kernel.reads:
                self._readers[each.tensor].append((kernel, each))

    @cached_property
    def _unfinished(self) -> dict[str, str]:
        """Results that only generated steps read, each with its Conv.

        TensorRT-RTX does such a Conv's epilogue in the reader's kernel, so an 8-bit Conv writes its sums in FP32.
        """
        found: dict[str, str] = {}
        for kernel in (
            each for each in self.kernels if each.first.role is Role.CONV and not self.habits.fuses_epilogues
        ):
            names = [name for step in kernel.steps for name in step.writes]
            reads = [each for name in names for each in self._readers.get(name, ())]
            if reads and all(reader.first.is_generated or each.node != reader.first.node for reader, each in reads):
                found |= dict.fromkeys(names, kernel.first.node)
        return found

    def maker_of(self, tensor: str) -> Kernel | None:
        return self._makers[tensor][0] if tensor in self._makers else None

    def feeders(self, node: str) -> list[Kernel]:
        """The kernels that make what the node reads."""
        reads = self._homes[node].reads if node in self._homes else []
        return [maker for each in reads if each.node == node and (maker := self.maker_of(each.tensor))]

    def around(self, nodes: Iterable[str]) -> list[Kernel]:
        """The kernels whose work depends on these nodes' formats."""
        pending = [name for name in nodes if name in self._homes]
        found, seen = dict.fromkeys(self._homes[name] for name in pending), set(pending)
        made = [name for kernel in found for step in kernel.steps for name in step.writes if name in self._unfinished]
        found |= dict.fromkeys(reader for name in made for reader, _ in self._readers.get(name, ()))
        while pending:
            for each in (each for each in self._operands[pending.pop()] if each.tensor in self._makers):
                kernel, step = self._makers[each.tensor]
                found[kernel] = None
                if step.keeps_values and step.node not in seen:
                    seen.add(step.node)
                    pending.append(step.node)
        return list(found)

    def work(self, kernel: Kernel, formats: Formats) -> Work:
        reads = {(each.tensor, self._stored_bits(kernel, each, formats)): each.elements for each in kernel.reads}
        writes = [
            (size, self._written_bits(name, formats))
            for step in kernel.steps
            for name, (size, _) in step.writes.items()
        ]
        weights = (
            each.elements * self._weight_bits(step, each, formats) for step in kernel.steps for each in step.weights
        )
        moved = sum(size * bits for (_, bits), size in reads.items()) + sum(weights)
        moved += sum(size * sum(widths) for size, widths in writes)
        copies = sum(size * (sum(widths) - max(widths, default=0)) for size, widths in writes)
        pointwise = sum(
            size
            for step in kernel.steps
            if step.role is Role.POINTWISE and step.reads
            for size, _ in step.writes.values()
        )
        work = Work(1, moved / 8, pointwise=pointwise, converted=copies / 8)
        if kernel.first.op == "Input":
            size, bits = self.inputs[kernel.first.node]
            as_given = all(
                BITS[formats.get(each.node, FP16_NODE).fetches(each.slot)] >= bits
                for each in self._uses[kernel.first.node]
            )
            if len(kernel.steps) == 1 and as_given:
                return Work()
            total = work.bytes + size * bits / 8
            work = work._replace(bytes=total, converted=total if len(kernel.steps) == 1 else work.converted)
        if kernel.first.is_heavy:
            work = self._with_arithmetic(
                work, kernel, formats, sum(size for size, widths in writes if widths and min(widths) <= 8)
            )
        return self._with_row_peaks(work, kernel, formats)

    def _with_arithmetic(self, work: Work, kernel: Kernel, formats: Formats, narrow_writes: int) -> Work:
        step, heavy = kernel.first, [each for each in kernel.steps if each.is_heavy]
        own = formats.get(step.node, FP16_NODE)
        kind = own.floats if step.op == "ConvTranspose" else own.multiplies_in
        unit = _UNITS.get(kind, Unit.FP16_WITH_FP32_SUMS if own.fp32_sums else Unit.FP16)
        narrow, is_conv = kind in EIGHT_BIT, step.role is Role.CONV
        outputs, macs = (
            sum(size for each in heavy for size, _ in each.writes.values()),
            sum(each.macs for each in heavy),
        )
        if is_conv and step.group_inputs and step.groups > 1 and step.group_inputs < _NARROW_GROUP:
            padding = self._padding(step, formats)
            zeros = (padding - 1) * sum(each.elements for each in step.reads)  # they are stored, at the input's size
            unit, macs, work = Unit.DEPTHWISE, macs * padding, work._replace(bytes=work.bytes + zeros)
        elif is_conv and step.group_inputs:  # tensor cores take their inputs in vectors
            macs *= (
                _rounded_up(step.group_inputs, 4 if step.group_inputs <= 4 else 128 // BITS[kind]) / step.group_inputs
            )
        work = work._replace(macs=macs, unit=unit, outputs=outputs, is_conv=is_conv, scores=step.scores)
        if step.role is Role.ATTENTION:
            if step.scores and (
                kind == "fp32" or (narrow and why_attention_splits(kind, step.head, step.length, step.length))
            ):
                return work._replace(launches=3, bytes=work.bytes + step.scores * (BITS[own.floats] + BITS[kind]) / 4)
            return work
        if kind == "nvfp4":
            # One kernel quantizes the input. No gemms are merged, and before each a kernel lays the scales out again.
            apart = step.reads[0].elements * FP4_BITS * (1 + len(heavy)) / 8
            work = work._replace(
                launches=1 + 2 * len(heavy), bytes=work.bytes + apart, converted=work.converted + apart
            )
            narrow = True
        if narrow_writes and not narrow and self.habits.quantizes_apart:
            apart = narrow_writes * BITS[own.floats] / 4
            return work._replace(launches=2, bytes=work.bytes + apart, converted=work.converted + apart)
        if (
            (narrow or narrow_writes)
            and next(iter(step.writes)) not in self._unfinished
            and len(kernel.steps) + is_conv > len(heavy)
            and not self.habits.fuses_epilogues
        ):
            return work._replace(spilled=outputs * (32 if narrow and is_conv else BITS[own.floats]) / 4)
        return work

    def _with_row_peaks(self, work: Work, kernel: Kernel, formats: Formats) -> Work:
        """A token's peak is free in a generated kernel. An epilogue cannot find it."""
        readers = (each for step in kernel.steps for name in step.writes for _, each in self._readers.get(name, ()))
        wanted = {each.tensor: each.elements for each in readers if formats.get(each.node, FP16_NODE).per_token}
        if not wanted or kernel.first.is_generated:
            return work
        apart = 4.0 * sum(wanted.values())
        return work._replace(
            launches=work.launches + 1, bytes=work.bytes + apart, converted=work.converted + apart, spilled=0.0
        )

    def _padding(self, step: Step, formats: Formats) -> float:
        padded = (
            self.habits.pads_groups and step.groups > 1 and formats.get(step.node, FP16_NODE).multiplies_in in EIGHT_BIT
        )
        return _rounded_up(step.group_inputs, 4) / step.group_inputs if padded and step.group_inputs else 1

    def _weight_bits(self, step: Step, weight: Operand, formats: Formats) -> float:
        kind = formats.get(weight.node, FP16_NODE).read(weight.slot)
        bits = weight.bits or (FP4_BITS if kind == "nvfp4" else BITS[kind])
        return bits * self._padding(step, formats)

    def _stored_bits(self, kernel: Kernel, operand: Operand, formats: Formats) -> float:
        """A value is stored in the narrower of the types that make and read it."""
        if operand.bits:
            return operand.bits
        if (conv := self._unfinished.get(operand.tensor)) and formats.get(conv, FP16_NODE).multiplies_in in EIGHT_BIT:
            return 32
        bits: float = (
            8
            if self._ends_in_eight_bits(operand, formats)
            else BITS[formats.get(operand.node, FP16_NODE).fetches(operand.slot)]
        )
        if operand.tensor in self.inputs:
            bits = min(bits, self.inputs[operand.tensor][1])
        elif operand.tensor in self._makers:
            maker = self._makers[operand.tensor][1]
            bits = min(bits, maker.writes[operand.tensor][1] or BITS[formats.get(maker.node, FP16_NODE).floats])
        return bits * (self._padding(kernel.first, formats) if operand.node == kernel.first.node else 1)

    def _ends_in_eight_bits(self, operand: Operand, formats: Formats) -> bool:
        pending, seen = [operand], set()
        while pending:
            own = formats.get((use := pending.pop()).node, FP16_NODE)
            if use.node in seen or (own.read(use.slot) in EIGHT_BIT and (use is operand or not own.per_token)):
                continue
            step = self._passing.get(use.node)
            if step is None or any(name in self.outputs or not self._uses[name] for name in step.writes):
                return False
            seen.add(use.node)
            pending += sorted(
                (each for name in step.writes for each in self._uses[name]),
                key=lambda each: each.node not in self._passing,
            )
        return True

    def _written_bits(self, tensor: str, formats: Formats) -> set[float]:
        widths = {self._stored_bits(kernel, each, formats) for kernel, each in self._readers.get(tensor, ())}
        return widths | {self.outputs[tensor][1]} if tensor in self.outputs else widths


def _rounded_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def _grouped(steps: Sequence[Step], outputs: Container[str], habits: Habits) -> list[Kernel]:
    """A light step joins the generated kernel that makes its latest input. Then epilogues join their layers."""
    kernels: list[Kernel] = []
    places: dict[str, int] = {}
    gemms: dict[str, int] = {}
    after_a_layer: set[int] = set()
    for step in steps:
        latest = max((places.get(each.tensor, -1) for each in step.reads), default=-1)
        head = kernels[latest].first if latest >= 0 else None
        place = len(kernels)
        if step.role is Role.GEMM and step.weights and len(step.reads) == 1:
            place = gemms.setdefault(step.reads[0].tensor, place)
        elif head and step.is_generated:
            if head.is_generated and not (step.role is Role.ROW_WISE and latest in after_a_layer):
                place = latest
            elif head.role is Role.CONV and step.role is not Role.ROW_WISE:
                after_a_layer.add(place)
        kernels += [Kernel([])] if place == len(kernels) else []
        kernels[place].steps.append(step)
        places |= dict.fromkeys(step.writes, place)
    readers: dict[int, set[int]] = defaultdict(set)
    for place, kernel in enumerate(kernels):
        for each in (each for step in kernel.steps for each in step.reads if places.get(each.tensor, place) != place):
            readers[places[each.tensor]].add(place)
    taken: set[int] = set()
    uses = Counter(each.tensor for step in steps for each in step.reads)
    # Of two layers before one Add, the main branch's does it. A shortcut reads what another layer reads too.
    for place in sorted(readers, key=lambda at: (sum(uses[each.tensor] for each in kernels[at].first.reads), -at)):
        layer = kernels[place]
        after = [each for each in sorted(readers[place] - taken) if kernels[each].first.is_generated]
        after = [each for each in after if not any(step.role is Role.ROW_WISE for step in kernels[each].steps)]
        alone = len(readers[place]) == 1 or (len(layer.steps) > 1 and not habits.shares_no_epilogue)
        leaves = any(name in outputs for step in layer.steps for name in step.writes)
        if layer.first.is_heavy and alone and not leaves:
            for at in after:
                only_moves = all(step.role is Role.MOVE for step in kernels[at].steps)
                if layer.first.role is not Role.ATTENTION or only_moves:
                    layer.steps += kernels[at].steps
                    taken.add(at)
    return [kernel for place, kernel in enumerate(kernels) if place not in taken]
