"""The search's algorithms, on errors that the tests choose. Plans come from the real planner."""

import itertools

import kit
import pytest
from hypothesis import given
from hypothesis import strategies as st

import trtamp
from trtamp.artifacts.plan import Cause
from trtamp.artifacts.verification import OutputErrors, Verification, decibels
from trtamp.compiler.ptq_stage import run_ptq
from trtamp.compiler.request import Request
from trtamp.compiler.search.cost import MacCost, cheapest
from trtamp.compiler.search.fallback import find_fallbacks
from trtamp.compiler.search.sensitivity import measure_sensitivity
from trtamp.compiler.search.trials import Split, Trials
from trtamp.compiler.setup import set_up
from trtamp.verification.layerwise.minimize import pruned

LAYERS = [f"layer{index}" for index in range(8)]
ERRORS = st.lists(st.floats(1e-4, 1), min_size=2, max_size=60)


class AddedErrors:
    """Each node adds its own share of the tolerance while it has a type that it is listed under."""

    def __init__(self, **by_type):
        self.by_type, self.calls = by_type, []

    def evaluate(self, plan, split):
        self.calls.append(split)
        ratio = sum(
            self.by_type.get(kind, {}).get(name, 0)
            for name, each in plan.nodes.items()
            for kind in {each.type, each.computes_in}
        )
        outputs = {"y": OutputErrors(kind="values", centred_db=decibels(1, ratio))}
        return Verification(
            samples=1, data="given", tolerance="", passed=ratio <= 1, failures=(), excess=ratio, outputs=outputs
        )

    def suspects(self, plan, failed, split):
        return []


@pytest.fixture(scope="module")
def planner():
    body = " ".join(f"[{name}] t{index + 1} = MatMul(t{index}, w{index})" for index, name in enumerate(LAYERS))
    source = kit.model(
        f"(float[N,16] t0) => (float[N,16] t8) {{ {body} }}", **{f"w{index}": kit.weight(16, 16) for index in range(8)}
    )
    options = trtamp.CompileOptions(precision="int8", calibrator="max", data=kit.noise(source, 64), engine=False)
    return run_ptq(set_up(source, Request.of(options), trtamp.Progress()), None).planner


def searched(planner, evaluator, guess=None):
    return find_fallbacks(Trials(planner, evaluator, {}), dict, MacCost(dict.fromkeys(LAYERS, 1.0), True), guess or {})


def fallen(found):
    return {name: each.type for name, each in found.plan.nodes.items() if each.type != "int8"}


def test_a_first_plan_that_passes_takes_one_evaluation(planner):
    evaluator = AddedErrors(int8=dict.fromkeys(LAYERS, 0.1))
    assert not fallen(searched(planner, evaluator)) and evaluator.calls == [Split.ALL]


@pytest.mark.parametrize("sensitive", list(itertools.combinations(LAYERS[::2], 2)))
def test_just_the_sensitive_layers_fall_back(planner, sensitive):
    found = searched(planner, AddedErrors(int8=dict.fromkeys(LAYERS, 0.01) | dict.fromkeys(sensitive, 3.0)))
    assert found.verification.passed and fallen(found) == dict.fromkeys(sensitive, "fp16")
    assert {found.plan.nodes[name].cause for name in sensitive} == {Cause.TOLERANCE}


def test_a_16_bit_fault_gets_fp32_and_leaves_the_rest_in_8_bits(planner):
    assert fallen(searched(planner, AddedErrors(fp16={"layer5": 9.0}))) == {"layer5": "fp32"}


def test_too_little_in_8_bits_becomes_fp16(planner):
    found = searched(planner, AddedErrors(int8=dict.fromkeys(LAYERS, 0.7)))
    assert fallen(found) == dict.fromkeys(LAYERS, "fp16") and found.plan.nodes["layer0"].cause is Cause.NO_GAIN


def test_if_nothing_passes_the_result_is_the_most_exact(planner):
    found = searched(planner, AddedErrors(fp16={"layer1": 2.0}, fp32={"layer1": 2.0}))
    assert found.verification.passed is False and fallen(found) == dict.fromkeys(LAYERS, "fp32")


def test_an_earlier_result_that_still_passes_takes_one_evaluation(planner):
    earlier, evaluator = searched(planner, AddedErrors(int8={"layer3": 5.0})), AddedErrors(int8={"layer3": 5.0})
    assert fallen(searched(planner, evaluator, earlier.fallbacks)) == {"layer3": "fp16"} and len(evaluator.calls) == 1


@given(ERRORS, st.data())
def test_sensitivity_finds_the_worst_layer_and_keeps_the_total_in_few_probes(errors, data):
    errors[worst := data.draw(st.integers(0, len(errors) - 1))] = 10 * sum(errors)
    groups, probes = [(str(index),) for index in range(len(errors))], []

    def probe(names):
        probes.append(names)
        return sum(errors[int(name)] for name in names)

    found = measure_sensitivity(groups, {name: 1.0 for (name,) in groups}, probe)
    assert max(found, key=found.get) == groups[worst] and len(probes) <= 24
    assert sum(found.values()) == pytest.approx(sum(errors))


@given(ERRORS, st.floats(0.01, 1), st.randoms())
def test_the_cheapest_fallbacks_are_enough_and_none_is_needless(errors, allowed, random):
    sensitivity = {(str(index),): each for index, each in enumerate(errors)}
    chosen = cheapest(sensitivity, {group: random.uniform(0.01, 1) for group in sensitivity}, allowed)
    room = allowed * sum(errors) - sum(each for group, each in sensitivity.items() if group not in chosen)
    assert room > -1e-9 and all(sensitivity[group] > room - 1e-9 for group in chosen)


@given(st.sets(st.integers(0, 63), max_size=3))
def test_halving_keeps_just_what_is_needed(needed):
    names, wanted = list(map(str, range(64))), frozenset(map(str, needed))
    assert pruned([names[:10], names[10:]], wanted.issubset, 60) == wanted


@pytest.mark.rtx
def test_a_layer_that_tensorrt_runs_in_float_falls_back_and_the_engine_is_built_again():
    source = kit.convnet()  # sm75 runs INT8 Convs in float
    result = kit.convert(
        source, "int8", data=kit.noise(source, 64), engine=True, backend="rtx", gpu="sm75", keep="stem=int8"
    )
    inner, stem = result.plan.nodes["inner"], result.plan.nodes["stem"]
    assert (inner.type, inner.cause, stem.type, stem.cause) == ("fp16", Cause.RAN_IN_FLOAT, "int8", Cause.PIN)
    assert (
        result.verification.passed
        and "inner" in result.manifest.widened
        and "int8" not in result.manifest.multiply_adds
    )
    assert kit.ops(result.model)["QuantizeLinear"] == 1 and "TensorRT runs 'stem' in float" in result.summary()
