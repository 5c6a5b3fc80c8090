"""Language models from text, and the ladder of formats for their weights."""

import functools
from pathlib import Path
from types import SimpleNamespace

import decoders
import kit
import numpy as np
import onnx
import pytest
from guides import follow
from kit import convert, types

import trtamp
from trtamp.compiler.search.size_budget import stored_bytes
from trtamp.graph.load import load_model
from trtamp.options import DataOptions
from trtamp.verification.input_probe import InputProbe
from trtamp.verification.stretching import Stretched
from trtamp.verification.verifier import Verifier

LAYERS = ("q", "k", "v", "out", "up", "down")


@pytest.fixture
def text(tmp_path):
    return {"data": decoders.texts(), "tokenizer": decoders.save_tokenizer(tmp_path / "tokenizer.json")}


def test_a_decoding_call_continues_its_prefill(text):
    probe = InputProbe(load_model(decoders.decoder()), DataOptions(tokenizer=text["tokenizer"]))
    calls = [each.feed for each in probe.read(text["data"][:5])]
    assert len(calls) == 10
    for prefill, step in zip(calls[::2], calls[1::2], strict=True):
        past = step["past_key_values.0.key"].shape[2]
        assert prefill["past_key_values.0.key"].shape[2] == 0 < past and step["attention_mask"].shape == (1, past + 1)
        np.testing.assert_allclose(
            probe.outputs(step)["logits"][0, 0], probe.outputs(prefill)["logits"][0, past], atol=1e-3
        )


@pytest.mark.parametrize(("context", "most"), [(None, decoders.POSITIONS), (100, 100)])
def test_the_profiles_are_for_a_prompt_and_for_each_token_after_it(text, context, most):
    prefill, step = convert(decoders.decoder(), context=context, **text).manifest.profiles
    assert (prefill["input_ids"].max, prefill["past_key_values.0.key"].max) == ((1, most), (1, 2, 0, 64))
    for end in ("min", "opt", "max"):
        shapes = {name: getattr(span, end) for name, span in step.items()}
        assert shapes["attention_mask"][1] == shapes["past_key_values.0.value"][2] + shapes["input_ids"][1]
    assert step["input_ids"].opt == (1, 1)
    assert step["attention_mask"].max == (1, most)


def test_validation_gives_a_candidate_its_own_cache(text):
    """Its logits are exact in every single call, and its stored values are wrong."""
    source, wrong = decoders.decoder(), onnx.ModelProto()
    wrong.CopyFrom(source)
    for each in wrong.graph.node:
        for side in (each.input, each.output):
            side[:] = [name.replace("present.0.value", "values") for name in side]
    wrong.graph.node.append(onnx.helper.make_node("Neg", ["values"], ["present.0.value"]))
    probe = InputProbe(load_model(source), DataOptions(tokenizer=text["tokenizer"]))
    verifier = Verifier.measuring(probe.source, probe.read(text["data"]))
    rises = [verifier.verify(load_model(each)).outputs["logits"].perplexity_rise for each in (source, wrong)]
    assert rises[0] < 1e-5 and rises[1] > 1e-3


def test_one_profile_takes_all_calls_unless_the_model_limits_their_length():
    source = decoders.decoder()
    (covering,) = InputProbe(load_model(source)).decoder_profiles(200, fewest=True)
    cache = covering["past_key_values.0.key"]
    assert (covering["input_ids"].max, cache.min[2], cache.max[2]) == ((1, 200), 0, 199)
    # Positions counted from the mask would pass the table's end.
    source.graph.node.insert(0, onnx.helper.make_node("CumSum", ["attention_mask", "one"], ["counted"]))
    source.graph.node.append(onnx.helper.make_node("Gather", ["places", "counted"], ["extra"]))
    source.graph.output.append(onnx.helper.make_tensor_value_info("extra", onnx.TensorProto.FLOAT, ["B", "S", 128]))
    assert len(InputProbe(load_model(source)).decoder_profiles(200, fewest=True)) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"context": 1000}, "fails on token 1000"),
        ({"context": 1}, "from 4 to"),
        ({"context": 64, "shapes": "input_ids:1x4"}, "Drop one"),
        ({"max_size": "2MB"}, "Add --precision int4"),
        ({"precision": "int4", "max_size": "lots"}, "Cannot use --max-size"),
    ],
)
def test_bad_options_are_named(text, options, message):
    with pytest.raises(trtamp.InputError, match=message):
        convert(decoders.decoder(), **text, **options)


def test_a_context_needs_a_cache():
    with pytest.raises(trtamp.InputError, match="key-value cache"):
        convert(kit.mlp(), context=64)


@pytest.mark.rtx
def test_int4_falls_back_to_8_bits_before_16_and_a_tied_table_is_stored_once(text, tmp_path):
    source = decoders.decoder()
    result = convert(source, "int4", output=tmp_path / "out", engine=True, backend="rtx", gpu="sm89", **text)
    found = types(result)
    assert {found[name] for name in LAYERS} == {"int4", "w8a16"} and found["head"] == found["lookup"] == "w8a16"
    assert len(result.manifest.profiles) == 1
    assert sum(each.shape in ((2048, 128), (128, 2048)) for each in kit.weights(result.model).values()) == 1
    assert convert(source, "int4", plan=tmp_path / "out/plan.json", **text).model == result.model
    loose = convert(source, "int4", tolerance="perplexity=0.9", **text)
    assert {types(loose)[name] for name in LAYERS} == {"int4"}


def test_w8a16_leaves_activations_in_fp16(text):
    result = convert(decoders.decoder(), "w8a16", **text)
    assert {types(result)[name] for name in LAYERS} == {"w8a16"} and not kit.ops(result.model)["QuantizeLinear"]
    assert trtamp.inspect(result.model)["nodes"]["up"]["type"] == "w8a16"


def test_a_larger_budget_is_met_with_less_loss(text):
    source, losses = decoders.decoder(words=6400), []
    for size in (1_100_000, 1_200_000, 1_500_000, 4_000_000):
        result = convert(source, "int4", max_size=size, tolerance="none", **text)
        assert stored_bytes(load_model(result.model)) <= size
        losses.append(result.verification.outputs["logits"].perplexity_rise)
    assert losses == sorted(losses, reverse=True) and losses[-1] < losses[0] / 100
    with pytest.raises(trtamp.ToleranceError, match="Within --max-size"):
        convert(source, "int4", max_size=1_100_000, tolerance="perplexity=0.0001", **text)


@pytest.mark.rtx
def test_the_guides_loop_generates_what_one_prefill_predicts(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(trtamp, "Engine", functools.partial(trtamp.Engine, simulate=True))
    onnx.save(decoders.decoder(), "model.onnx")
    Path("passages.txt").write_text("\n".join(text["data"]))
    names = follow("language-models", {"prompt": "w5 w9 w300"})
    ids = np.int64([names["tokens"]])
    assert ids.shape == (1, 3 + 32)
    feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": np.arange(ids.size)[None]}
    with trtamp.Engine("build/model") as engine:
        logits = engine.infer(engine.example() | feed)["logits"][0]
    assert (logits.argmax(1)[2:-1] == ids[0, 3:]).all()


def test_at_a_stretched_size_a_shift_of_all_logits_is_no_error_and_hides_none():
    rows = 3 * kit.normal(1, 2, 64)

    def excess(reference, candidate):
        runner = SimpleNamespace(infer_impl=lambda _: {"logits": candidate})
        (reading,) = Stretched("", {}, {"logits": reference}, True, None).shortfalls(runner, (), (), {"logits"})
        return reading.excess

    assert excess(rows, rows + 10) < 1e-6 and excess(rows + 100, 100 - rows) > 1


@pytest.mark.parametrize("precision", ["fp8", "int8", "w8a16"])
def test_a_tied_table_is_rounded_for_its_output_layer_and_stored_once(precision):
    source = kit.model(
        """(int64[N,2] ids, int64[N,2] more, float[N,128] x) => (float[N,2048] y, float[N,2,128] rows) {
            a = Gather(table, ids)  b = Gather(table, more)  rows = Add(a, b)  y = Gemm<transB=1>(x, table) }""",
        table=kit.weight(2048, 128),
    )
    mixing = kit.weight(4, 128)
    data, unseen = (
        {"ids": ids, "more": ids[::-1].copy(), "x": kit.normal(256, 4) @ mixing}
        for ids in kit.random.integers(0, 2048, (2, 256, 2))
    )
    options = {"data": data, "eval_data": unseen, "tolerance": "none"}
    refined, plain = convert(source, precision, **options), convert(source, precision, calibrator="max", **options)
    assert sum(each.size == 2048 * 128 for each in kit.weights(refined.model).values()) == 1
    assert refined.verification.outputs["y"].sqnr_db > plain.verification.outputs["y"].sqnr_db + 1
    assert refined.verification.outputs["rows"].sqnr_db > plain.verification.outputs["rows"].sqnr_db - 6
