import ml_dtypes
import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from trtamp.data.spool import Spool

TYPES = st.sampled_from([np.float32, np.float16, np.int64, np.uint8, np.bool_, "U3"])
ARRAYS = arrays.arrays(TYPES, arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=4))


@given(st.lists(st.dictionaries(st.sampled_from("abc"), ARRAYS | ARRAYS.map(np.transpose)), max_size=5))
def test_what_goes_in_comes_out_in_order_any_number_of_times(entries):
    spool = Spool()
    stored = [spool.append(each) for each in entries]
    for found in (list(spool), list(spool), [{name: a.whole() for name, a in each.items()} for each in stored]):
        assert [list(each) for each in found] == [list(each) for each in entries]
        for actual, expected in zip(found, entries, strict=True):
            for name, array in expected.items():
                np.testing.assert_array_equal(actual[name], array, strict=True)


def test_reading_back_parses_no_python_and_keeps_types_that_numpy_lacks(monkeypatch):
    """`ast` is not thread-safe in some releases of Python, and servers compile and compare in threads."""
    spool, values = Spool(), np.arange(4).astype(ml_dtypes.bfloat16)
    spool.append({"x": values})
    monkeypatch.delattr("ast.literal_eval")
    np.testing.assert_array_equal(next(iter(spool))["x"], values, strict=True)
