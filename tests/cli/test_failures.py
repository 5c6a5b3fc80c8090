"""Status 1 means out of tolerance, and nothing else."""

import json
import os
import resource
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from kit import mlp, normal

import trtamp
from trtamp.cli import main

LATIN = os.fsdecode(b"caf\xe9")
COMPILE = ["compile", "m.onnx", "--data", "d.npz", "--no-engine", "-o", "out"]


@pytest.fixture(autouse=True)
def _folder_with_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("m.onnx").write_bytes(mlp().SerializeToString())
    np.savez("d.npz", x=normal(64, 32))


def program(*words, **options):
    return subprocess.run([sys.executable, "-m", "trtamp", *words], text=True, stderr=subprocess.PIPE, **options)


def test_paths_that_are_not_utf8_work_and_the_json_is_valid(capsys):
    os.rename("m.onnx", f"{LATIN}.onnx")
    os.rename("d.npz", f"{LATIN}.npz")
    assert main(["compile", f"{LATIN}.onnx", "--data", f"{LATIN}.npz", "--no-engine", "-o", LATIN, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["output"] == r"caf\xe9"
    assert trtamp.inspect(LATIN)["manifest"]["source"]["name"] == r"caf\xe9.onnx"
    assert main(["compare", f"{LATIN}.onnx", LATIN, "--data", f"{LATIN}.npz"]) == 0


@pytest.mark.parametrize("option", ["--ort-library", "--plugin-library"])
def test_a_library_whose_path_is_not_utf8_is_refused(capsys, option):
    Path(LATIN).touch()
    assert main([*COMPILE, option, LATIN]) == 2 and r"caf\xe9' is not UTF-8" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("error", "status", "words"),
    [
        (KeyError("x"), 5, "Unexpected KeyError in test_failures.py"),
        (SystemExit(1), 5, "Unexpected SystemExit"),
        (RuntimeError("can't start new thread"), 3, "too little memory"),
        (ImportError("libx.so: failed to map segment from shared object"), 3, "too little memory"),
        (ImportError("no module named x"), 3, "missing or broken"),
    ],
)
def test_any_exception_has_a_status_of_its_own(capsys, monkeypatch, error, status, words):
    def fail(path):
        raise error

    monkeypatch.setattr(trtamp, "inspect", fail)
    assert main(["inspect", "m.onnx", "--json"]) == status
    out, err = capsys.readouterr()
    assert json.loads(out)["exit_status"] == status and words in err and err.count("\n") == 1


@pytest.mark.parametrize("megabytes", [60, 400])
def test_too_little_memory_is_never_status_1(megabytes):
    done = program(
        *COMPILE,
        env=os.environ | {"OPENBLAS_NUM_THREADS": "2"},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (megabytes * 10**6,) * 2),
    )
    # Where it runs out depends on the machine, and a native library may end it with a signal.
    assert done.returncode not in (1, 2, 4) and "Traceback" not in done.stderr, done.stderr


def test_a_native_library_cannot_choose_the_status():
    Path("loader.py").write_text("import ctypes\nctypes.CDLL(None).exit(1)")
    done = program(*COMPILE, "--data=loader.py", "--json", stdout=subprocess.PIPE)
    assert done.returncode == json.loads(done.stdout)["exit_status"] == 3 and "native library" in done.stderr


def test_the_program_still_exits_with_1_for_a_result_that_falls_short():
    done = program(*COMPILE, "--require=int8=0.5", "--json", stdout=subprocess.PIPE)
    assert done.returncode == json.loads(done.stdout)["exit_status"] == 1 and "native" not in done.stderr


def test_standard_output_on_a_full_disk_is_status_3():
    with open("/dev/full", "w") as full:
        done = program("inspect", "m.onnx", stdout=full)
    assert done.returncode == 3 and "Traceback" not in done.stderr
