"""An output folder is whole, whenever its compile is killed and whoever else writes it."""

import os
import subprocess
import sys
import time

import kit
import numpy as np
import onnx
import pytest

import trtamp

# Dies, with no chance to clean up, at the Nth file operation that touches the output's parent folder.
DYING = """
import os, sys
from trtamp.cli import main

left = int(sys.argv[1])

def count(event, arguments):
    global left
    if event.startswith(("open", "os.", "shutil.")) and "results" in repr(arguments[:2]) and (left := left - 1) < 0:
        os._exit(9)

sys.addaudithook(count)
sys.exit(main(sys.argv[2:]))
"""


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(source := kit.mlp(), "model.onnx")
    np.savez("data.npz", **kit.noise(source))
    trtamp.compile("model.onnx", "results/out", precision="fp32", engine=False)
    return ["compile", "model.onnx", "--data=data.npz", "--no-engine", "-o", "results/out"]


def precision_of_the_whole_folder():
    found = trtamp.inspect("results/out")
    assert not found["altered"] and set(os.listdir("results/out")) == {
        *found["manifest"]["files"],
        "manifest.json",
        "report.html",
    }
    return found["manifest"]["precision"]


def test_a_killed_compile_leaves_the_old_folder_or_the_new(command):
    seen = []
    for operations in range(3, 100, 4):
        status = subprocess.run(
            [sys.executable, "-c", DYING, str(operations), *command], capture_output=True
        ).returncode
        seen.append(precision_of_the_whole_folder())
        if status == 0:
            break
    assert status == 0 and seen[0] == "fp32" and seen[-1] == "fp16" and len(seen) > 3
    drafts = [each for each in os.scandir("results") if each.name != "out"]
    for draft in drafts:
        os.utime(draft, (time.time() - 2 * 86400,) * 2)
    trtamp.compile("model.onnx", "results/out", data="data.npz", engine=False)
    assert drafts and os.listdir("results") == ["out"]


def test_compiles_that_share_a_folder_all_succeed_and_leave_one_result(command):
    saving = "import sys, trtamp; r = trtamp.compile('model.onnx', precision=sys.argv[1], data='data.npz', engine=False, calibrator=sys.argv[2] or None)\nprint(flush=True); input()\nfor _ in range(150): r.save('results/out')"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    children = [
        subprocess.Popen([sys.executable, "-c", saving, kind, calibrator], **pipes)
        for kind, calibrator in (("fp16", ""), ("int8", "auto"))
    ]
    for child in children:
        child.stdout.readline()
    for child in children:
        print(file=child.stdin, flush=True)
    assert [child.communicate() and child.returncode for child in children] == [0, 0]
    assert precision_of_the_whole_folder() in ("fp16", "int8") and os.listdir("results") == ["out"]
