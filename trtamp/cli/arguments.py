"""The groups of options that several commands take."""

from __future__ import annotations

import argparse
from typing import Any

MODEL = "an ONNX file, or hf://owner/repo/file.onnx"
INCLUDE = "the folder with TensorRT's headers; default: $TENSORRT_INCLUDE_DIR, or the system's"
LABELS = "class numbers (.npy, text or CSV), rows of file and class, class names, or folders, filenames or column"
TOLERANCE = "sqnr=30, cosine=0.999, agreement=0.99, top1-drop=0.005 or abs=A,rel=R, each also as OUTPUT:..."


def compile_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help=MODEL)
    add("-o", "--output", metavar="DIR", required=True, help="the output folder")
    add(
        "--precision",
        metavar="TYPE",
        type=str.lower,
        help="the narrowest type allowed: fp32, fp16 (default), bf16, int8, fp8, int4, or auto for the fastest",
    )
    add("--outputs", metavar="NAME", nargs="+", action="extend", help="cut the graph at these tensors")
    add("--io-type", metavar="TYPE", type=str.lower, help="the type of the float inputs and outputs")
    add("--no-engine", dest="engine", action="store_false", help="stop at the ONNX file")

    group = parser.add_argument_group("data and calibration")
    data_options(group)
    calibration_options(group)
    add = group.add_argument
    add("--calibration", metavar="FILE", help="a stored calibration, or a TensorRT calibration cache")
    add("--no-reuse", dest="reuse", action="store_false", help="calibrate anew, even if DIR has the same calibration")
    add("--granularity", metavar="G", help="one weight scale per channel (default) or per tensor")

    add = parser.add_argument_group("verification").add_argument
    add("--eval-data", metavar="D", help="inputs to verify on; default: a quarter of --data, kept out of calibration")
    add("--labels", metavar="L", help=LABELS)
    add("--tolerance", metavar="T", action="append", help=f"{TOLERANCE}; none measures but never widens")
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
    engine_options(parser)


def data_options(group: Any, required: bool = False) -> None:
    add = group.add_argument
    add("--data", metavar="D", required=required, help="real inputs: .npz or .npy, images, text, or a folder of them")
    add("--samples", metavar="N", type=int, help="use only this many samples")
    add("--preprocess", metavar="P", help="for images: a preset such as imagenet, or steps")
    add("--tokenizer", metavar="T", help="for text: tokenizer.json or hf://owner/repo[,text=C,pair=C,max-length=N]")


def calibration_options(group: Any) -> None:
    add = group.add_argument
    add(
        "--calibrator",
        metavar="C",
        type=str.lower,
        help="auto (default), entropy, max, percentile, mse or, in compile, dynamic",
    )
    add("--percentile", metavar="P", type=float, help="for --calibrator percentile; default 99.99")
    add("--placement", metavar="P", help="which operators are INT8: fused (default), smart or full")
    add("--ort-library", dest="ort_libraries", metavar="FILE", action="append", help="ONNX Runtime custom operators")


def engine_options(parser: argparse.ArgumentParser) -> None:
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
    add("--include", metavar="DIR", help=INCLUDE)
    add("--workspace", metavar="SIZE", help="the most GPU memory that a layer may borrow, as in 4GiB")
    add("--timing-cache", metavar="FILE", help="TensorRT's kernel timings: read if it exists, and then written")
    add("--version-compatible", action="store_true", help="let later releases of this TensorRT load the engine")
    add("--hardware-compatible", action="store_true", help="let every GPU from sm80 on load the engine")
    add("--plugin-library", dest="plugin_libraries", metavar="FILE", action="append", help="a TensorRT plugin library")


def _comma_separated(text: str) -> list[str]:
    return [part.strip() for part in text.split(",") if part.strip()]


def _condition(text: str) -> tuple[str, str, list[str]]:
    op, _, rest = text.partition(":")
    attribute, _, values = rest.partition("=")
    if not (op and attribute and values):
        raise argparse.ArgumentTypeError(f"cannot read {text!r}; write it as in Resize:mode=cubic")
    return op.strip(), attribute.strip(), _comma_separated(values)
