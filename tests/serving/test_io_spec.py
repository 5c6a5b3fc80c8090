import itertools
import threading
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from trtamp import InputError
from trtamp.artifacts.shapes import ShapeRange
from trtamp.serving.io_spec import IoSpec, TensorSpec
from trtamp.serving.pool import Pool
from trtamp.serving.triton_config import largest_batch

X = {"x": TensorSpec(np.dtype("float32"), ("N", "T"))}
sizes = st.lists(st.integers(1, 6), min_size=3, max_size=3).map(sorted)
spans = st.tuples(sizes, sizes).map(lambda axes: profile(*zip(*axes, strict=True)))


def profile(least, usual, most):
    return {"x": ShapeRange(min=least, opt=usual, max=most)}


def chosen(io_spec, *shape):
    try:
        return io_spec.accept({"x": np.empty(shape, np.float32)}).profile
    except InputError:
        return None


def test_the_profile_that_was_tuned_for_the_nearest_shape_is_chosen():
    io_spec = IoSpec(X, X, [profile((1, 1), (1, 16), (64, 64)), profile((1, 1), (32, 16), (64, 128))])
    assert [chosen(io_spec, *shape) for shape in ((2, 16), (24, 16), (1, 100), (65, 1))] == [0, 1, 1, None]


@given(st.lists(spans, min_size=1, max_size=3))
def test_a_shape_is_taken_exactly_when_a_profile_holds_it_and_triton_joins_only_such_shapes(profiles):
    io_spec = IoSpec(X, X, profiles)
    most, _ = largest_batch(io_spec)
    for n, t in itertools.product(range(8), repeat=2):
        spans = [each["x"] for each in profiles]
        holding = [i for i, s in enumerate(spans) if s.min[0] <= n <= s.max[0] and s.min[1] <= t <= s.max[1]]
        assert chosen(io_spec, n, t) in (holding or [None])
        if holding and most:
            assert n <= most and all(chosen(io_spec, size, t) is not None for size in range(1, most + 1))


def test_values_that_set_a_shape_choose_the_profile_and_are_part_of_the_key():
    ranges = [{"size": [(1, 1), (2, 2), (4, 4)]}, {"size": [(5, 1), (8, 2), (9, 4)]}]
    io_spec = IoSpec({"size": TensorSpec(np.dtype("int64"), (2,))}, X, (), ranges)
    first, second, third = (io_spec.accept({"size": np.int64(each)}) for each in ([1, 4], [2, 4], [9, 4]))
    assert (first.profile, third.profile) == (0, 1) and first.key != second.key
    assert io_spec.example(1)["size"].tolist() == [8, 2]
    with pytest.raises(InputError, match=r"'size' holds \[9, 5\], not from \[1, 1\] to \[4, 4\]"):
        io_spec.accept({"size": np.int64([9, 5])})


def test_the_pool_gives_a_shape_its_last_context_or_else_the_one_idle_longest():
    pool, used = Pool("ab"), []
    for key in (1, 2, 1, 1, 2, 3, 2):
        used.append(pool.take(key))
        pool.give(used[-1], key)
    assert "".join(used) == "abaabab"


def test_waiting_threads_are_served_in_order_and_before_the_pool_closes():
    pool, served = Pool("a"), []

    def call(index):
        item = pool.take()
        served.append(index)
        pool.give(item)

    held = pool.take()
    threads = [threading.Thread(target=call, args=[index]) for index in range(5)]
    threads.append(threading.Thread(target=lambda: served.append(pool.close())))
    for count, thread in enumerate(threads, 1):
        thread.start()
        while len(pool._waiting) < count:
            time.sleep(0.001)
    pool.give(held)
    for thread in threads:
        thread.join()
    assert served == [0, 1, 2, 3, 4, ["a"]]
