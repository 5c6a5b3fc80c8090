"""Every option that commands share, each declared once. It loads no other library, so that `--help` is instant.

A field gives the keyword, the flag, its help, the recorded command and the fingerprint that allows reuse.
"""

from __future__ import annotations

import argparse
import math
import numbers
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any, Literal, Self

from trtamp.errors import InputError, require_choice
from trtamp.flags import Options, Stage, as_word, option

if TYPE_CHECKING:
    from trtamp.artifacts.plan import Plan
    from trtamp.data.profiles import ShapeSpecs
    from trtamp.data.samples import Data
    from trtamp.files import PathLike
    from trtamp.graph.pins import PinSpecs
    from trtamp.numerics import FloatType, Precision
    from trtamp.ptq.collect import Calibrator
    from trtamp.ptq.stored import CalibrationSource
    from trtamp.verification.tolerance import ToleranceSpec

CALIBRATION, PLAN, OTHER = Stage
DATA, SCALES, VERIFICATION, TYPES, ENGINE = "data", "calibration", "verification", "types", "engine"
PIPELINE = "in the engine, around the model"
TRAINING = "training; the first limit ends it, by default 10 minutes or 200 epochs"
DEFAULT_MINUTES, DEFAULT_EPOCHS = 10.0, 200.0
CONFIGURABLE = (
    *("bench", "build", "calibrate", "compare", "compile", "convert"),
    *("debug", "estimate", "export-triton", "finetune", "run"),
)
"""The commands that take `--config`. Each may have a table of its own in that file."""

Condition = tuple[str, str, Sequence[object]]
"""(operator, attribute, values)"""


@dataclass(frozen=True)
class OpLists:
    """Each list that is given replaces the default one. An operator in no list follows its inputs."""

    low: Collection[str] | None = None
    fp32: Collection[str] | None = None
    conditional: Collection[Condition] | None = None
    """A node stays in FP32 if its attribute has one of the values."""


def _commas(text: str) -> list[str]:
    return [part.strip() for part in text.split(",") if part.strip()]


def _joined(operators: Iterable[str]) -> list[str]:
    return [",".join(sorted(operators))]


def _conditions(text: str) -> list[Condition]:
    op, _, rest = text.partition(":")
    attribute, _, values = rest.partition("=")
    if text and not (op and attribute and values):
        raise argparse.ArgumentTypeError(f"cannot read {text!r}; write it as in Resize:mode=cubic")
    return [(op.strip(), attribute.strip(), _commas(values))] if text else []


def _condition_texts(conditions: Iterable[Condition]) -> list[str]:
    return [f"{op}:{attribute}={','.join(map(str, values))}" for op, attribute, values in conditions] or [""]


def shape_specs(specs: ShapeSpecs) -> list[str]:
    """As `--shape` spells them."""
    if isinstance(specs, Mapping):
        return [f"{name}:{_shapes_text(shapes)}" for name, shapes in specs.items()]
    return list(map(str, specs if isinstance(specs, Iterable) and not isinstance(specs, str) else [specs]))


def task_specs(specs: Iterable[str] | Mapping[str, str]) -> list[str]:
    """As `--task` spells them."""
    if isinstance(specs, Mapping):
        return [f"{name}:{kind}" for name, kind in specs.items()]
    return list(map(str, specs if isinstance(specs, Iterable) else [] if specs is None else [specs]))


def _shapes_text(shapes: Any) -> str:
    if isinstance(shapes, str):
        return shapes
    try:
        several = shapes if len(shapes) and isinstance(shapes[0], Iterable) else [shapes]
        return ",".join("x".join(map(str, shape)) or "scalar" for shape in several)
    except (TypeError, LookupError):
        return repr(shapes)  # for the message


@dataclass(frozen=True, kw_only=True)
class DataOptions(Options):
    """The fingerprint has the samples themselves, so none of these counts towards it."""

    data: Data | None = option(None, OTHER, DATA, "real inputs: .npz, .npy, images, audio, text, or a folder", "D")
    samples: int | None = option(None, OTHER, DATA, "use only this many samples", "N", parse=int)
    preprocess: str | None = option(
        None, OTHER, DATA, "for images or audio: a preset such as imagenet or whisper, or steps", "P"
    )
    tokenizer: PathLike | None = option(
        None, OTHER, DATA, "for text: tokenizer.json or hf://owner/repo[,text=C,pair=C,max-length=N]", "T"
    )

    @classmethod
    def take(cls, keywords: dict[str, Any]) -> Self:
        """Remove these options from `keywords`, and leave the others."""
        return cls(**{each.name: keywords.pop(each.name) for each in fields(cls) if each.name in keywords})


@dataclass(frozen=True, kw_only=True)
class SimulatorOptions(Options):
    ort_libraries: Sequence[PathLike] = option(
        (), OTHER, None, "ONNX Runtime custom operators", "FILE", "--ort-library", action="append"
    )


@dataclass(frozen=True, kw_only=True)
class PluginOptions(Options):
    plugin_libraries: Sequence[PathLike] = option(
        (), OTHER, ENGINE, "a TensorRT plugin library", "FILE", "--plugin-library", action="append"
    )


@dataclass(frozen=True, kw_only=True)
class EngineOptions(PluginOptions, SimulatorOptions):
    """Those of `Engine` that `run` and `bench` offer."""

    simulate: bool = option(False, OTHER, None, "run the folder's ONNX model on the CPU, with the engine's rounding")
    device: int = option(0, OTHER, None, "the GPU's number; default 0", "N", parse=int)
    graphs: bool = option(True, OTHER, None, "do not replay CUDA graphs")
    allow_host_code: bool = option(False, OTHER, None, "trust a bare engine that is version-compatible")


@dataclass(frozen=True, kw_only=True)
class RunOptions(EngineOptions, DataOptions):
    pass


@dataclass(frozen=True, kw_only=True)
class ConvertOptions(SimulatorOptions, DataOptions):
    """What `convert` checks its steps with."""


@dataclass(frozen=True, kw_only=True)
class CalibrateOptions(SimulatorOptions, DataOptions):
    calibrator: Calibrator = option(
        None,
        CALIBRATION,
        SCALES,
        "auto (default), entropy, max, percentile, mse or, in compile, dynamic",
        "C",
        parse=str.lower,
    )
    percentile: float | None = option(
        None, CALIBRATION, SCALES, "for --calibrator percentile; default 99.99", "P", parse=float
    )
    placement: str = option(
        "fastest", CALIBRATION, SCALES, "which operators are 8-bit: fastest (default), fused, smart or full", "P"
    )


@dataclass(frozen=True, kw_only=True)
class CompareOptions(PluginOptions, SimulatorOptions, DataOptions):
    labels: Any = option(
        None,
        OTHER,
        VERIFICATION,
        "class numbers (.npy, text or CSV), rows of file and class, class names, or folders, filenames or column",
        "L",
    )
    tolerance: ToleranceSpec = option(
        None,
        OTHER,
        VERIFICATION,
        "score=0.999, sqnr=30, cosine=0.999, agreement=0.99, top1-drop=0.005, perplexity=0.05 or abs=A,rel=R, each "
        "also as OUTPUT:...; or none",
        "T",
        action="append",
    )
    task: Iterable[str] | Mapping[str, str] = option(
        (),
        OTHER,
        VERIFICATION,
        "how to judge an output: classes, multilabel, detection, segmentation, keypoints, embedding, "
        "ranking, sequence, language or values; inferred by default",
        "[OUTPUT:]KIND",
        action="append",
        spell=task_specs,
    )
    engine: bool = option(True, OTHER, None, "build and run no engine")


@dataclass(frozen=True, kw_only=True)
class BuildOptions(PluginOptions, DataOptions):
    shapes: ShapeSpecs = option(
        (),
        OTHER,
        ENGINE,
        "an input's min, opt and max shape, as in x:1x3x8,4x3x8,32x3x8",
        "NAME:MIN,OPT,MAX",
        "--shape",
        action="append",
        spell=shape_specs,
    )
    backend: str | None = option(
        None, OTHER, ENGINE, "tensorrt or rtx; default: tensorrt where it is installed", "B", parse=str.lower
    )
    gpu: str | Iterable[str] | None = option(
        None,
        OTHER,
        ENGINE,
        "as in rtx4090, h100 or sm89; default: the GPU present, else every GPU that can be built for",
        "NAME",
        action="append",
    )
    plugins: bool = option(
        False, OTHER, ENGINE, "keep Multicast and Requantize nodes, and put their library beside the engine"
    )
    include: PathLike | None = option(
        None,
        OTHER,
        ENGINE,
        "the folder with TensorRT's headers; default: $TENSORRT_INCLUDE_DIR, or the system's",
        "DIR",
    )
    workspace: int | str | None = option(
        None, OTHER, ENGINE, "the most scratch memory that a layer may use, as in 4GiB", "SIZE"
    )
    timing_cache: PathLike | None = option(
        None, OTHER, ENGINE, "TensorRT's kernel timings: read if it exists, and then written", "FILE"
    )
    version_compatible: bool = option(False, OTHER, ENGINE, "let later releases of this TensorRT load the engine")
    hardware_compatible: bool = option(False, OTHER, ENGINE, "let every GPU from sm80 on load the engine")


@dataclass(frozen=True, kw_only=True)
class CompileOptions(BuildOptions, CompareOptions, CalibrateOptions):
    """Each is the command line's option of the same name; docs/reference.md describes them."""

    precision: Precision | Literal["auto"] | None = option(
        None,
        OTHER,
        None,
        "the narrowest type: fp32, fp16 (default), bf16, int8, fp8, w8a16, int4, nvfp4, or auto for the fastest",
        "TYPE",
        parse=str.lower,
    )
    outputs: Sequence[str] = option((), CALIBRATION, None, "cut the graph at these tensors", "NAME", action="several")
    io_type: FloatType | None = option(
        None, PLAN, None, "the type of the float inputs and outputs", "TYPE", parse=str.lower
    )

    raw_input: bool = option(
        False, CALIBRATION, PIPELINE, "take uint8 pixels with channels last, and scale them as --preprocess says"
    )
    postprocess: str | Sequence[str] = option(
        (),
        CALIBRATION,
        PIPELINE,
        "nms[,score=0.25,iou=0.45,max=300], argmax, topk=5, mean-pool, cls-pool, normalize or last-token",
        "[OUTPUT:]STEP",
        action="append",
    )

    calibration: CalibrationSource | None = option(
        None, PLAN, SCALES, "a stored calibration, or a TensorRT calibration cache", "FILE"
    )
    reuse: bool = option(True, OTHER, SCALES, "calibrate anew, even if DIR has the same calibration")
    granularity: str = option(
        "channel", CALIBRATION, SCALES, "one weight scale per channel (default) or per tensor", "G"
    )

    eval_data: Data | None = option(
        None, OTHER, VERIFICATION, "the validation set; default: a quarter of --data, kept out of calibration", "D"
    )
    save_reference: int | None = option(
        None,
        OTHER,
        VERIFICATION,
        "put this many samples and their outputs in DIR, to check an engine elsewhere",
        "N",
        parse=int,
    )
    max_size: int | str | None = option(
        None, PLAN, TYPES, "with int4 or w8a16: fit the weights in this size, as in 100MB", "SIZE"
    )
    context: int | None = option(
        None,
        OTHER,
        ENGINE,
        "for a decoder with a key-value cache: the most tokens in all; default 1024",
        "N",
        parse=int,
    )
    require: str | Iterable[str] | Mapping[str, float] = option(
        (), OTHER, VERIFICATION, "fail unless this share of the MACs has this type", "TYPE=SHARE", action="append"
    )

    keep: PinSpecs = option(
        (),
        PLAN,
        TYPES,
        "pin the nodes with this name or glob; TYPE defaults to fp32",
        "PATTERN[=TYPE]",
        action="append",
    )
    keep_op: PinSpecs = option((), PLAN, TYPES, "pin every node of this operator", "OP[=TYPE]", action="append")
    plan: PathLike | Plan | None = option(None, OTHER, TYPES, "replay a plan.json, edited or not", "FILE")
    level: str | None = option(None, PLAN, TYPES, "measured (default), classes, O0, OD, O1 or O2", "L")
    promote: bool = option(True, PLAN, TYPES, "at O2, run a node in 16 bits even if an input is FP32")
    allow: Collection[str] = option(
        (), PLAN, TYPES, "run this operator in 16 bits", "OP", parse=_commas, action="extend", spell=_joined
    )
    deny: Collection[str] = option(
        (), CALIBRATION, TYPES, "keep this operator in FP32", "OP", parse=_commas, action="extend"
    )
    low_ops: Collection[str] | None = option(
        None,
        PLAN,
        TYPES,
        "replace the 16-bit list of level 'classes'",
        "OP",
        parse=_commas,
        action="extend",
        spell=_joined,
    )
    fp32_ops: Collection[str] | None = option(
        None, PLAN, TYPES, "replace its FP32 list", "OP", parse=_commas, action="extend", spell=_joined
    )
    fp32_when: Collection[Condition] | None = option(
        None,
        PLAN,
        TYPES,
        "replace its conditional list",
        "OP:ATTRIBUTE=VALUE",
        parse=_conditions,
        action="extend",
        spell=_condition_texts,
    )
    narrow_weights: bool = option(True, PLAN, TYPES, "store weights in FP32, behind Casts", name="--fp32-weights")
    op_lists: OpLists | None = None
    """Gives `low_ops`, `fp32_ops` and `fp32_when` at once."""

    def __post_init__(self) -> None:
        if lists := self.op_lists:
            parts = {"low_ops": lists.low, "fp32_ops": lists.fp32, "fp32_when": lists.conditional}
            for name, value in {**parts, "level": self.level or "classes", "op_lists": None}.items():
                object.__setattr__(self, name, value)
        super().__post_init__()

    def for_a_plan(self, plan: Plan) -> Self:
        """These options, less those that the plan has settled."""
        settled = {each.keyword: each.default for each in self.declared() if each.flag.stage <= PLAN}
        return replace(self, **settled, precision=None, plan=plan)


@dataclass(frozen=True, kw_only=True)
class TrainOptions(CompileOptions):
    """docs/training.md describes those that `compile` does not have."""

    precision: Precision | Literal["auto"] | None = option(
        "int8",
        OTHER,
        None,
        "the narrowest type: int8 (default), fp8 or int4; with --sparsity also fp16, bf16 or fp32",
        "TYPE",
        parse=str.lower,
    )
    labels: Any = option(
        None,
        OTHER,
        TRAINING,
        "train on the class of each sample of --data, and not only on the FP32 model's answers",
        "L",
    )
    plan: None = None
    raw_input: bool = False
    postprocess: str | Sequence[str] = ()
    minutes: float | None = option(None, OTHER, TRAINING, "stop after this much training time", "M", parse=float)
    epochs: float | None = option(None, OTHER, TRAINING, "stop after this many passes over the data", "E", parse=float)
    steps: int | None = option(None, OTHER, TRAINING, "stop after this many batches", "N", parse=int)
    batch_size: int = option(8, OTHER, TRAINING, "samples in a step; default 8", "N", parse=int)
    rate: float = option(1.0, OTHER, TRAINING, "a factor on the learning rates; default 1", "R", parse=float)
    sparsity: str | None = option(None, OTHER, TRAINING, "prune to 2:4 first, and learn from the dense model", "2:4")
    augment: bool = option(True, OTHER, TRAINING, "do not warp, recolour and mix images")
    eval_labels: Any = option(None, OTHER, TRAINING, "with --labels, the classes of --eval-data", "L")
    checkpoint: PathLike | None = option(
        None, OTHER, TRAINING, "save to this file and resume from it; default DIR.checkpoint.npz", "FILE"
    )
    device: str | None = option(
        None, OTHER, TRAINING, "cpu, cuda or cuda:N; default: a GPU if PyTorch has one", "D", parse=str.lower
    )
    seed: int = option(0, OTHER, TRAINING, "for the order and augmentation of the samples; default 0", "N", parse=int)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("steps", "epochs", "minutes", "batch_size", "rate"):
            value, whole = getattr(self, name), name in ("steps", "batch_size")
            fits = isinstance(value, numbers.Integral if whole else numbers.Real) and 0 < float(value) < math.inf
            if not fits and (value is not None or name in ("batch_size", "rate")):
                kind = "a whole number" if whole else "a number"
                raise InputError(f"--{name.replace('_', '-')} is {value!r}. Give {kind} above zero.")
        if not isinstance(self.seed, numbers.Integral) or self.seed < 0:
            raise InputError(f"--seed is {self.seed!r}. Give a whole number, zero or more.")
        if self.raw_input or self.postprocess:
            raise InputError(
                "finetune trains the model alone, so it takes neither raw_input nor postprocess. Drop them."
            )
        require_choice("sparsity", self.sparsity or "2:4", ("2:4",))

    @property
    def compiling(self) -> CompileOptions:
        return CompileOptions(**{each.name: getattr(self, each.name) for each in fields(CompileOptions)})

    def share_done(self, steps: int, epochs: float, seconds: float) -> float:
        """From 0 to 1. The first limit to be reached ends the run."""
        limits = (self.steps, self.epochs, self.minutes)
        limits = limits if any(limits) else (None, DEFAULT_EPOCHS, DEFAULT_MINUTES)
        return min(
            1.0, max(done / limit for done, limit in zip((steps, epochs, seconds / 60), limits, strict=True) if limit)
        )


def command_line(command: str, model: object, options: Options) -> tuple[str, ...]:
    """The command that repeats a run, for its manifest and report."""
    path = as_word(model, "model")
    return ("trtamp", command, f"./{path}" if path.startswith("-") else path, "-o", "build/again", *options.words())
