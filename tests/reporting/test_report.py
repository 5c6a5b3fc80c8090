import os
import re
import shlex
import shutil
import subprocess

import detectors
import kit
import numpy as np
import onnx
import pytest

import trtamp
from trtamp.cli import main

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
HOSTILE = "</td></script><img src=x onerror=\"document.title='owned'\">&amp;{{ 7*7 }}"


def page(result):
    return (result.folder / "report.html").read_text()


@pytest.fixture
def result():
    source = kit.convnet()
    kit.node(source, "inner").name = HOSTILE
    return kit.convert(source, "int8", data=kit.noise(source), keep=["head"])


def browse(html, script, tmp_path, *flags):
    """What `script` returns in the loaded page."""
    if not CHROMIUM:
        pytest.skip("needs Chromium")
    probe = f"<script>document.body.dataset.found = (() => {{ {script} }})()</script>"
    (tmp_path / "page.html").write_text(html + probe)
    quiet = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update --disable-sync"
    as_root = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command = [
        CHROMIUM,
        *quiet.split(),
        *as_root,
        *flags,
        f"--user-data-dir={tmp_path}/profile",
        "--dump-dom",
        (tmp_path / "page.html").as_uri(),
    ]
    return re.search(
        r'<body data-found="([^"]*)"', subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    )[1]


def test_it_opens_with_the_verdict_and_needs_nothing_else(result):
    html = page(result)
    assert re.search(r"<h1>[^<]*int8, within tolerance", html) and html.index("<h1>") < html.index("<table")
    assert not re.search(r"""<[^>]*\s(src|href)=["'](?!#)|url\(|@import""", html)
    assert "pinned by --keep head" in html.partition("have a higher precision")[2].partition("</table>")[0]


def test_the_curve_ends_at_the_outputs_error_and_each_quantized_tensor_is_drawn():
    source = kit.convnet()
    sample = {"x": kit.normal(1, 16, 8, 8)}
    result = kit.convert(source, "int8", data=kit.noise(source), eval_data=sample, tolerance="none")
    drawn = dict(re.findall(r"<circle[^>]*><title>(\w+): ([\d.]+)</title>", page(result)))
    assert list(drawn) == [node.name for node in source.graph.node]
    assert float(drawn["head"]) == pytest.approx(kit.worst_db(result), abs=0.1)
    thresholds = dict(re.findall(r"<bdi>(\w+)</bdi></span>threshold ([\d.]+)", page(result)))
    assert list(thresholds) == ["x", "h", "r"]
    assert float(thresholds["x"]) == pytest.approx(127 * result.plan.nodes["stem"].quantizers[0].scale, rel=0.01)


@pytest.mark.rtx
def test_planned_types_stand_beside_built_ones():
    source = kit.convnet()
    html = page(
        trtamp.compile(source, precision="int8", data=kit.noise(source), keep=["head=fp16"], backend="rtx", gpu="sm89")
    )
    built = dict(re.findall(r"<td>(\w+)<td>Conv<td><span[^>]*>\w+</span><td>([^<]*)", html))
    assert built == {"stem": "8-bit conv", "inner": "8-bit conv", "head": "fp16 conv"}


def test_its_command_makes_the_same_model_again(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = kit.convnet()
    onnx.save(source, "my model.onnx")
    np.savez("-data.npz", **kit.noise(source))
    options = {
        "keep": {"head": "fp16"},
        "shapes": {"x": [(1, 16, 8, 8), (2, 16, 8, 8), (4, 16, 8, 8)]},
        "tolerance": ["sqnr=20", "y:cosine=0.9"],
    }
    result = trtamp.compile("my model.onnx", precision="int8", data="-data.npz", samples=24, engine=False, **options)
    assert main(shlex.split(shlex.join(result.manifest.command))[1:]) == 0
    assert trtamp.inspect("build/again")["manifest"]["files"] == result.manifest.as_json()["files"]


def test_names_stay_text_and_rows_can_be_searched_and_sorted(result, tmp_path):
    script = """
        const names = () => [...body.rows].map((row) => row.cells[1].textContent.length).join("-");
        const found = [document.images.length, document.title.includes("owned"), names()];
        search.value = "INT8 conv"; search.dispatchEvent(new Event("input")); found.push(names());
        search.value = ""; search.dispatchEvent(new Event("input"));
        table.tHead.rows[0].cells[4].firstChild.click(); found.push(names().split("-").slice(0, 3).join("-"));
        document.querySelector("a[data-find]").click(); found.push(names());
        return found.join(" ");"""
    size = len(HOSTILE)
    assert browse(page(result), script, tmp_path).split() == [
        "0",
        "false",
        f"4-4-{size}-3-9-4",
        f"4-{size}-3",
        f"4-4-{size}",
        "4",
    ]


def test_5000_layers_are_laid_out_a_page_at_a_time(tmp_path):
    chain = "  ".join(f"[n{index}] t{index + 1} = Tanh(t{index})" for index in range(5000))
    result = trtamp.compile(
        kit.model(f"(float[1,4] t0) => (float[1,4] t5000) {{ {chain} }}"), engine=False, tolerance="none"
    )
    script = """const first = body.rows.length; more.click(); const second = body.rows.length;
        search.value = "n4999"; search.dispatchEvent(new Event("input")); return [first, second, count.textContent];"""
    assert browse(page(result), script, tmp_path) == "200,800,1 of 5000 nodes"


def test_an_operator_that_the_runtime_expands_by_its_shapes_is_drawn():
    source = kit.model(
        "(float[2,4,8] x) => (float[2,4,8] y, float[2,4,2] state) { [conv] y, state = CausalConvWithState(x, w) }",
        opset=27,
        w=kit.normal(4, 1, 3),
    )
    assert "<title>conv/" in page(trtamp.compile(source, data={"x": kit.normal(8, 4, 8)}, engine=False))


def test_a_detectors_outputs_share_a_line_and_its_sorted_boxes_are_not_drawn():
    images = np.float32(detectors.pictures(16).transpose(0, 3, 1, 2)) / 255
    result = kit.convert(detectors.yolo(), data=images, postprocess="nms")
    (line,) = re.findall(r"((?:\w+, ){3}\w+): [\d.]+% of detections", result.summary())
    assert sorted(line.split(", ")) == ["boxes", "classes", "count", "scores"]
    drawn = re.findall(r"<circle[^>]*><title>([^:]+): ", page(result))
    assert "body" in drawn and not [name for name in drawn if "Gather" in name]
    assert re.search(r"<td>mean IoU of matched boxes<td>output0<td[^>]*>[\d.]+<td[^>]*>0.96<td[^>]*>met", page(result))


def test_exact_nodes_lie_on_a_line_of_their_own():
    source = kit.convnet()
    html = page(kit.convert(source, data=kit.noise(source), keep=["stem"]))
    (height,) = re.findall(r'd="M0 ([\d.]+)h\d+"/><text[^>]*>exact<', html)
    assert re.findall(rf'<circle[^>]*cy="{height}"[^>]*><title>(\w+)', html)[0] == "stem"
    assert not re.search(rf'<circle[^>]*cy="{height}"[^>]*><title>\w+: \d', html)


def test_a_narrow_page_does_not_scroll_sideways(result, tmp_path):
    script = "return [innerWidth < 600, document.documentElement.scrollWidth <= innerWidth];"
    assert browse(page(result), script, tmp_path, "--window-size=500,800") == "true,true"


def test_no_check_is_shown_as_met_on_generated_inputs():
    html = page(kit.convert(kit.mlp()))
    assert "The inputs were generated" in html and ">met" not in html
