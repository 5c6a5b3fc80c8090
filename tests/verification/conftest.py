import kit
import numpy as np
import pytest

import trtamp
from trtamp.data.samples import read_samples
from trtamp.graph.load import load_model
from trtamp.options import CompareOptions
from trtamp.verification.reference import Reference
from trtamp.verification.tolerance import parse_tolerance
from trtamp.verification.verifier import Verifier

TAILS = {
    "plain": "{0} = Neg(index)",
    "head": "{0} = MatMul(index, one)",
    "sigmoid": "{0} = Sigmoid(index)",
    "picked": "{0}, {0}_index = TopK(index, k)",
}


@pytest.fixture
def verdict():
    """Holds given outputs against given FP32 ones. The graph is never run: it only says where they come from."""

    def verdict(reference, candidate, tail="plain", inputs=None, labels=None, precision="int8", **options):
        reference, candidate = (
            {"y": each} if isinstance(each, np.ndarray) else each for each in (reference, candidate)
        )
        count, inputs = len(next(iter(reference.values()))), inputs or {}
        declared = "".join(f", int64[N,T] {name}" for name in inputs)
        outputs = ", ".join(f"float[N,1] {name}" for name in reference)
        body = " ".join(TAILS[tail].format(name) for name in reference)
        source = load_model(
            kit.model(f"(float[N,1] index{declared}) => ({outputs}) {{ {body} }}", one=[[1.0]], k=np.int64([1]))
        )
        samples = read_samples({"index": np.arange(count, dtype=np.float32)[:, None], **inputs}, source.inputs)

        def batches(arrays):
            return [{name: each[batch.positions] for name, each in arrays.items()} for batch in samples]

        tolerance = parse_tolerance(CompareOptions(**options), precision, list(reference))
        verifier = Verifier.of(
            Reference.kept(source, samples, trtamp.Progress(), batches(reference)), "given", tolerance, labels
        )
        return verifier.verify_outputs(zip(samples, batches(candidate), strict=True), "saved")

    return verdict
