"""Times the CUDA kernels beside a device-to-device copy, and beside the same work in PyTorch, eager and compiled."""

import argparse
import ctypes
import statistics
import struct
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import torch

from trtamp.runtime.plugin_library import FLAGS, SOURCES, find_nvcc

CODES = {torch.float32: 0, torch.float16: 1}
LARGE, ACTIVATION, SMALL = 2**28, 2**22, 2**14
SCALE, REPEATS, ROUNDS = 0.05, 20, 9


def microseconds(work):
    """The median over replays of a CUDA graph, so that no contender pays for Python."""
    work()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(REPEATS):
            work()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(ROUNDS + 1)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:])) * 1e3 / REPEATS


def launch(function, *arguments):
    if status := function(*arguments, ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)):
        raise SystemExit(f"The launch failed with CUDA error {status}.")


def multicast(kernels, sources, dtype):
    targets = [torch.empty_like(each, dtype=dtype) for each in sources]
    casts = (
        struct.pack("PPqii", a.data_ptr(), b.data_ptr(), a.numel(), CODES[a.dtype], CODES[dtype])
        for a, b in zip(sources, targets, strict=True)
    )
    launch(kernels.trtamp_multicast, b"".join(casts), len(sources))
    return targets


def requantize(kernels, x, scale):
    y, scratch = torch.empty_like(x, dtype=torch.int8), torch.empty(1025, device="cuda")
    pointers = x.data_ptr(), y.data_ptr(), scratch[1024:].data_ptr(), scratch.data_ptr()
    launch(kernels.trtamp_requantize, struct.pack("PPPPqiiff", *pointers, x.numel(), CODES[x.dtype], 0, 1, scale or 0))
    return [y]


def multicast_in_pytorch(sources, dtype):
    return [each.to(dtype) for each in sources]


def requantize_in_pytorch(x, scale):
    return [(x.float() / (scale or x.abs().amax().float() / 127)).round_().clamp_(-128, 127).to(torch.int8)]


def cases():
    """A title, the two functions, their arguments, and the bytes that must move."""
    wide = torch.randn(LARGE, device="cuda").relu_()  # half zeros, as a layer's input is
    half = wide.half()
    casting, rounding = (multicast, multicast_in_pytorch), (requantize, requantize_in_pytorch)
    yield "Multicast, FP32 to FP16, 2^28", *casting, ([wide], torch.float16), 6 * LARGE
    yield "Multicast, FP16 to FP32, 2^28", *casting, ([half], torch.float32), 6 * LARGE
    for name, x in (("FP32", wide), ("FP16", half)):
        yield f"Requantize, {name}, given scale, 2^28", *rounding, (x, SCALE), x.nbytes + LARGE
        yield f"Requantize, {name}, measured scale, 2^28", *rounding, (x, None), 2 * x.nbytes + LARGE
    yield "Requantize, FP16, measured scale, 2^22", *rounding, (half[:ACTIVATION].clone(), None), None
    yield "Requantize, FP16, measured scale, 2^14", *rounding, (half[:SMALL].clone(), None), None
    small = [each.clone() for each in wide[: 8 * SMALL].split(SMALL)]
    yield "Multicast, FP32 to FP16, 8 of 2^14", *casting, (small, torch.float16), None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sources", type=Path, default=SOURCES, help="another version of plugins/")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernels.so")
        subprocess.run([find_nvcc(), *FLAGS, "-arch=native", given.sources / "kernels.cu", "-o", path], check=True)
        kernels = ctypes.CDLL(str(path))
    source, target = torch.randn(2, LARGE, device="cuda")
    copying = 2 * source.nbytes / microseconds(lambda: target.copy_(source))
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}. A copy moves {copying / 1e3:,.0f} GB/s.")
    print("| Work and values | Time, us | Share of a copy's rate | PyTorch, us | torch.compile, us |")
    print("|---|---|---|---|---|")
    for title, ours, theirs, arguments, nbytes in cases():
        torch.compiler.reset()
        peers = [theirs] if given.no_compile else [theirs, torch.compile(theirs, dynamic=False)]
        for mine, expected in zip(ours(kernels, *arguments), theirs(*arguments), strict=True):
            # PyTorch multiplies by the reciprocal, so a tie may round the other way.
            torch.testing.assert_close(mine, expected, rtol=0, atol=int(mine.dtype == torch.int8))
        mine = microseconds(partial(ours, kernels, *arguments))
        share = f"{nbytes / mine / copying:.0%}" if nbytes else "In the cache"
        others = " | ".join(f"{microseconds(partial(each, *arguments)):,.1f}" for each in peers)
        print(f"| {title} | {mine:,.1f} | {share} | {others} |", flush=True)


if __name__ == "__main__":
    main()
