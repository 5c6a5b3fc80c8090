import contextlib
import functools
import hashlib
import json
import os
import pty
import resource
import signal
import subprocess
import sys
import termios
import time
from pathlib import Path

import numpy as np
import onnx
import pytest
from kit import convnet, mlp, normal

from trtamp.cli import main

COMPILE = "compile m.onnx --data d.npz --no-engine -o out"


@pytest.fixture(autouse=True)
def _folder_with_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(mlp(), "m.onnx")
    np.savez("d.npz", x=normal(64, 32))


def snapshot():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file() and "failed" not in str(path)}


def as_json(capsys, line):
    capsys.readouterr()
    assert main([*line.split(), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def read_until(terminal, word):
    shown = b""
    with contextlib.suppress(OSError):  # the child has closed its end
        while word not in shown and (more := os.read(terminal, 4096)):
            shown += more
    return shown


def start(line, **options):
    return subprocess.Popen([sys.executable, "-m", "trtamp", *line.split()], **options)


@pytest.mark.rtx
def test_compile_writes_the_whole_folder_and_says_what_was_verified(capsys):
    assert main("compile m.onnx --data d.npz --precision int8 --backend rtx --gpu sm89 -o out".split()) == 0
    summary = capsys.readouterr().out
    assert all(text in summary for text in ("within tolerance", "SQNR", "16 samples kept out", "TensorRT-RTX", "sm89"))
    assert {"model.onnx", "model.engine", "plan.json", "calibration.json", "report.html", "manifest.json"} <= set(
        os.listdir("out")
    )
    manifest = json.loads(Path("out/manifest.json").read_text())
    assert manifest["format_version"] == 1
    assert manifest["source"]["sha256"] == hashlib.sha256(Path("m.onnx").read_bytes()).hexdigest()
    assert (
        main("build out/model.onnx --backend rtx --gpu sm89 --minShapes x:1x32 --maxShapes x:4x32 -o built".split())
        == 0
    )
    assert "x:1x32,4x32,4x32" in capsys.readouterr().out
    assert main("inspect out --layers".split()) == 0
    assert "gemm" in capsys.readouterr().out


def test_calibrate_merge_compile_and_inspect(capsys):
    np.savez("e.npz", x=normal(36, 32))
    for name in "de":
        assert main(f"calibrate m.onnx --data {name}.npz --calibrator entropy -o {name}.json".split()) == 0
    assert as_json(capsys, "calibrate m.onnx --merge d.json e.json -o all.json")["samples"] == 100
    assert (
        as_json(capsys, "calibrate --merge all.json -o all.cache")["scales"]
        == as_json(capsys, "inspect all.cache")["scales"]
    )
    assert as_json(capsys, "compile m.onnx --precision int8 --calibration all.json --data d.npz --no-engine -o out")[
        "multiply_adds"
    ] == {"int8": 1}
    assert as_json(capsys, "inspect out")["operators"]["MatMul"] == {"int8": 2}
    for path in ("m.onnx", "out", "out/plan.json", "all.json"):
        assert main(["inspect", path, "--nodes"]) == 0
        assert ("entropy" if path == "all.json" else "second") in capsys.readouterr().out


def test_list_options_reach_the_policy(capsys):
    assert as_json(capsys, f"{COMPILE} --low-ops Conv --fp32-ops MatMul,Exp --fp32-when Resize:mode=cubic")[
        "node_types"
    ] == {"fp32": 3}
    assert as_json(capsys, f"{COMPILE} --level O2 --no-promote --deny Relu")["node_types"] == {"fp16": 2, "fp32": 1}


def test_inspect_notices_an_altered_file(capsys):
    main(COMPILE.split())
    Path("out/calibration.json").write_text("{}")
    assert as_json(capsys, "inspect out")["altered"] == ["calibration.json"]


def test_doctor_reports_the_libraries(capsys):
    assert as_json(capsys, "doctor")["packages"]["onnx"] == onnx.__version__
    assert main(["doctor"]) == 0 and "TensorRT-RTX" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("compile gone.onnx --no-engine -o out", 2, "No such file"),
        ("compile cut.onnx --no-engine -o out", 2, "truncated"),
        ("compile empty.onnx --no-engine -o out", 2, "empty or truncated"),
        ("compile d.npz --no-engine -o out", 2, "not an ONNX model"),
        ("compile hf://owner --no-engine -o out", 2, "names no repository"),
        ("compile m.onnx --precision int8 --no-engine -o out", 2, "only from real inputs"),
        ("compile m.onnx --data nan.npy --no-engine -o out", 2, "NaN in sample 0"),
        ("compile m.onnx --no-engine -o .", 2, "would delete"),
        ("compile out/model.onnx --no-engine -o out", 2, "would delete"),
        ("compile m.onnx --no-engine -o mine", 2, "trtamp did not write it"),
        ("compile m.onnx --no-engine -o d.npz", 2, "is a file"),
        ("calibrate m.onnx --data d.npz -o m.onnx", 2, "an input of this run"),
        ("calibrate m.onnx --data d.npz -o mine/notes.txt", 2, "not a calibration"),
        (f"{COMPILE} --calibration out/plan.json", 2, "not a trtamp calibration"),
        (f"{COMPILE} --tolerance sqnr=90 --keep first=fp16", 1, "out.failed"),
        (f"{COMPILE} --require int8=0.5", 1, "--require asks for"),
    ],
)
def test_a_failure_gives_one_paragraph_and_touches_nothing(capsys, line, status, message):
    main(COMPILE.split())
    Path("cut.onnx").write_bytes(Path("m.onnx").read_bytes()[:3000])
    Path("empty.onnx").touch()
    np.save("nan.npy", np.full((4, 32), np.nan, np.float32))
    os.mkdir("mine")
    Path("mine/notes.txt").write_text("keep me")
    before = snapshot()

    assert main(line.split()) == status

    error = capsys.readouterr().err
    assert message in error and error.count("\n") == 1
    assert snapshot() == before
    assert Path("out.failed/report.html").exists() == (status == 1)


def test_an_earlier_output_is_replaced_but_a_users_file_in_it_is_not(capsys):
    assert main(COMPILE.split()) == main("compile m.onnx --tolerance none --no-engine -o out".split()) == 0
    assert not Path("out/calibration.json").exists() and sorted(os.listdir()) == ["d.npz", "m.onnx", "out"]
    Path("out/notes.txt").write_text("keep me")
    assert main(COMPILE.split()) == 2 and "'notes.txt'" in capsys.readouterr().err


def test_a_full_disk_is_exit_3_and_loses_nothing():
    main(COMPILE.split())
    before = snapshot()
    child = start(
        COMPILE, stderr=subprocess.PIPE, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))
    )
    error = child.communicate()[1].decode()
    assert child.returncode == 3 and "no room" in error and "Traceback" not in error
    assert snapshot() == before


def test_progress_shows_on_a_terminal_and_ctrl_c_is_exit_130():
    main(COMPILE.split())
    np.savez("d.npz", x=normal(200_000, 32))
    before = snapshot()
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    os.mkdir("tmp")
    heeding = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background job ignores it
    child = start(COMPILE, stderr=theirs, env=os.environ | {"TMPDIR": "tmp"}, preexec_fn=heeding)
    os.close(theirs)
    shown = read_until(ours, b"observe")
    time.sleep(0.05)  # past the bar's own constructor
    child.send_signal(signal.SIGINT)
    shown += read_until(ours, b"untouched")
    assert child.wait() == 130 and b"Interrupted" in shown and b"Traceback" not in shown, shown
    assert snapshot() == before


def test_two_processes_write_the_same_model_and_plan():
    onnx.save(convnet(), "m.onnx")
    np.savez("d.npz", x=normal(64, 16, 8, 8))
    line = "compile m.onnx --data d.npz --precision int8 --placement full --tolerance sqnr=36 --no-engine -o out"
    children = [start(line + seed, env=os.environ | {"PYTHONHASHSEED": seed}) for seed in "12"]
    assert [each.wait() for each in children] == [0, 0]
    for name in ("model.onnx", "plan.json", "calibration.json"):
        assert Path("out1", name).read_bytes() == Path("out2", name).read_bytes()
