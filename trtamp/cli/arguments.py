"""The commands and their options. An option's `dest` is the keyword of the Python function behind it."""

from __future__ import annotations

import argparse
from typing import Any, NoReturn

from trtamp import __version__

_MODEL = "an ONNX file, or hf://owner/repo/file.onnx"
_INCLUDE = "the folder with TensorRT's headers; default: $TENSORRT_INCLUDE_DIR, or the system's"
_DATA = "real inputs: a .npz file with one array per input, or a .npy file"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}. See `{self.prog} --help`.\n")


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="trtamp", description="Compile FP32 ONNX models to verified TensorRT engines.")
    parser.add_argument("--version", action="version", version=f"trtamp {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        # Options that are not given are left out, so that each default is stated once, in Python.
        sub = commands.add_parser(
            name, help=summary, description=summary, argument_default=argparse.SUPPRESS, allow_abbrev=False
        )
        sub.add_argument("--json", action="store_true", help="print JSON instead of text")
        return sub

    _compile_options(command("compile", "make a verified engine from an FP32 model"))
    _calibrate_options(command("calibrate", "collect statistics and choose INT8 scales"))

    build = command("build", "make an engine from a graph that already has its types")
    build.add_argument("model", metavar="MODEL", help=_MODEL)
    build.add_argument("-o", "--output", metavar="DIR", required=True, help="the output folder")
    build.add_argument("--data", metavar="D", help="inputs whose shapes the engine must take")
    _engine_options(build)

    inspect = command("inspect", "describe a model, an output folder, a plan or a calibration")
    inspect.add_argument("path", metavar="PATH")
    inspect.add_argument("--nodes", action="store_true", help="list every node, with its type and reason")
    inspect.add_argument("--layers", action="store_true", help="list the engine's layers")

    plugins = command("plugins", "compile the Multicast and Requantize plugin library")
    plugins.add_argument("action", choices=["build"])
    plugins.add_argument("--include", metavar="DIR", help=_INCLUDE)
    plugins.add_argument("--gpu", metavar="SM", action="append", help="as in sm89; default: every major architecture")

    command("doctor", "say what is installed and what is missing")

    demo = command("demo", "download a small real model and compile it")
    demo.add_argument("-o", "--output", metavar="DIR", default="build/demo", help="default: build/demo")
    demo.add_argument("--precision", type=str.lower, help="default: int8")
    demo.add_argument("--no-engine", dest="engine", action="store_false", help="stop at the ONNX file")
    _engine_options(demo)
    return parser


def _compile_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help=_MODEL)
    add("-o", "--output", metavar="DIR", required=True, help="the output folder")
    add(
        "--precision",
        metavar="TYPE",
        type=str.lower,
        help="the narrowest type allowed: fp32, fp16 (default), bf16, int8, fp8 or int4",
    )
    add("--outputs", metavar="NAME", nargs="+", action="extend", help="cut the graph at these tensors")
    add("--io-type", metavar="TYPE", type=str.lower, help="the type of the float inputs and outputs")
    add("--no-engine", dest="engine", action="store_false", help="stop at the ONNX file")

    group = parser.add_argument_group("data and calibration")
    _data_options(group)
    add = group.add_argument
    add("--calibration", metavar="FILE", help="a stored calibration, or a TensorRT calibration cache")
    add("--granularity", metavar="G", help="one weight scale per channel (default) or per tensor")

    add = parser.add_argument_group("verification").add_argument
    add("--eval-data", metavar="D", help="inputs to verify on; default: a quarter of --data, kept out of calibration")
    add("--labels", metavar="L", help="a .npy file with the class of each sample")
    add(
        "--tolerance",
        metavar="T",
        action="append",
        help="sqnr=30, cosine=0.999, agreement=0.99, top1-drop=0.005 or abs=A,rel=R, each also as OUTPUT:...; "
        "none measures but never widens",
    )
    add(
        "--require",
        metavar="TYPE=SHARE",
        action="append",
        help="fail unless this share of the multiply-adds has this type",
    )

    add = parser.add_argument_group("types").add_argument
    add(
        "--keep",
        metavar="PATTERN[=TYPE]",
        action="append",
        help="pin the nodes with this name or glob; TYPE defaults to fp32",
    )
    add("--keep-op", metavar="OP[=TYPE]", action="append", help="pin every node of this operator")
    add("--plan", metavar="FILE", help="replay a plan.json, edited or not")
    add("--level", metavar="L", help="measured (default), classes, O0, OD, O1 or O2")
    add("--no-promote", dest="promote", action="store_false", help="at O2, narrow a node even if an input is FP32")
    for flag, text in (
        ("--allow", "narrow this operator"),
        ("--deny", "keep this operator in FP32"),
        ("--low-ops", "replace the narrow list of level 'classes'"),
        ("--fp32-ops", "replace its FP32 list"),
    ):
        add(flag, metavar="OP", action="extend", type=_comma_separated, help=text)
    add(
        "--fp32-when",
        metavar="OP:ATTRIBUTE=VALUE",
        action="append",
        type=_condition,
        help="replace its conditional list",
    )
    add("--fp32-weights", dest="narrow_weights", action="store_false", help="store weights in FP32, behind Casts")
    _engine_options(parser)


def _calibrate_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", nargs="?", help=f"{_MODEL}; optional with --merge")
    add("-o", "--output", metavar="FILE", required=True, help="JSON, or TensorRT's cache if it ends in .cache")
    _data_options(parser)
    add(
        "--merge",
        "--calibration",
        metavar="FILE",
        nargs="+",
        action="extend",
        help="join these calibrations, or convert one",
    )
    add("--format", dest="file_format", choices=("json", "tensorrt"), help="whatever the file's name")


def _data_options(group: Any) -> None:
    add = group.add_argument
    add("--data", metavar="D", help=_DATA)
    add("--samples", metavar="N", type=int, help="use only this many samples")
    add(
        "--calibrator",
        metavar="C",
        type=str.lower,
        help="auto (default), entropy, max, percentile, mse or, in compile, dynamic",
    )
    add("--percentile", metavar="P", type=float, help="for --calibrator percentile; default 99.99")
    add("--placement", metavar="P", help="which operators are INT8: fused (default), smart or full")
    add("--ort-library", dest="ort_libraries", metavar="FILE", action="append", help="ONNX Runtime custom operators")


def _engine_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("engine").add_argument
    add("--shape", dest="shapes", metavar="NAME:MIN,OPT,MAX", action="append", help="as in x:1x3x8,4x3x8,32x3x8")
    for flag in ("--minShapes", "--optShapes", "--maxShapes"):
        add(flag, *(["--shapes"] if flag == "--optShapes" else []), metavar="SPEC", help="as in trtexec")
    add("--backend", metavar="B", type=str.lower, help="tensorrt or rtx; default: tensorrt where it is installed")
    add("--gpu", metavar="SM", action="append", help="as in sm89; default: the GPU present, else every RTX GPU")
    add(
        "--plugins",
        action="store_true",
        help="keep Multicast and Requantize nodes, and put their library beside the engine",
    )
    add("--include", metavar="DIR", help=_INCLUDE)
    add("--plugin-library", dest="plugin_libraries", metavar="FILE", action="append", help="a TensorRT plugin library")


def _comma_separated(text: str) -> list[str]:
    return [part.strip() for part in text.split(",") if part.strip()]


def _condition(text: str) -> tuple[str, str, list[str]]:
    op, _, rest = text.partition(":")
    attribute, _, values = rest.partition("=")
    if not (op and attribute and values):
        raise argparse.ArgumentTypeError(f"cannot read {text!r}; write it as in Resize:mode=cubic")
    return op.strip(), attribute.strip(), _comma_separated(values)
