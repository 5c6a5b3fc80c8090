"""Times the CUDA kernels beside a device-to-device copy and beside the same work in PyTorch operators."""

import ctypes
import struct
import subprocess
import tempfile
from pathlib import Path

import torch

from trtamp.runtime.plugin_library import FLAGS, SOURCES, find_nvcc

FP32, FP16 = 0, 1
LARGE, SMALL, ACTIVATION = 2**28, 2**14, 2**22


def seconds(work, repeats):
    """The best of five rounds, launch costs included."""
    rounds = []
    for _ in range(5):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(repeats):
            work()
        end.record()
        end.synchronize()
        rounds.append(start.elapsed_time(end) / 1e3 / repeats)
    return min(rounds)


def launcher(function, *arguments):
    stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
    if status := function(*arguments, stream):
        raise SystemExit(f"The launch failed with CUDA error {status}.")
    return lambda: function(*arguments, stream)


def main():
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernels.so")
        subprocess.run([find_nvcc(), *FLAGS, "-arch=native", SOURCES / "kernels.cu", "-o", path], check=True)
        kernels = ctypes.CDLL(str(path))
    scratch = torch.empty(1025, device="cuda")

    def multicast(sources, targets):
        casts = (
            struct.pack("PPqii", a.data_ptr(), b.data_ptr(), a.numel(), FP32, FP16)
            for a, b in zip(sources, targets, strict=True)
        )
        return launcher(kernels.trtamp_multicast, b"".join(casts), len(sources))

    def requantize(x, y, out_scale):
        pointers = x.data_ptr(), y.data_ptr(), scratch[1024:].data_ptr(), scratch.data_ptr()
        return launcher(
            kernels.trtamp_requantize, struct.pack("PPPPqiiff", *pointers, x.numel(), FP32, 0, 1, out_scale)
        )

    x = torch.randn(LARGE, device="cuda")
    copy, halves, integers = (torch.empty_like(x, dtype=each) for each in (torch.float32, torch.float16, torch.int8))
    print(torch.cuda.get_device_name())
    copying = 8 * LARGE / seconds(lambda: copy.copy_(x), 10)
    for name, work, traffic in (
        ("Multicast", multicast([x], [halves]), 6),
        ("Requantize, calibrated", requantize(x, integers, 0.05), 5),
        ("Requantize, measured", requantize(x, integers, 0), 9),
    ):
        rate = traffic * LARGE / seconds(work, 10)
        print(f"{name}: {rate / 1e9:.0f} GB/s, {rate / copying:.0%} of a copy's (target 90%)")

    sources, targets = x[: 8 * SMALL].split(SMALL), halves[: 8 * SMALL].split(SMALL)
    part = x[:ACTIVATION]
    for name, ours, theirs in (
        ("Multicast of 8 small tensors", multicast(sources, targets), lambda: [each.half() for each in sources]),
        (
            "Measured Requantize",
            requantize(part, integers, 0),
            lambda: (part / (part.abs().amax() / 127)).round_().clamp_(-128, 127).to(torch.int8),
        ),
    ):
        mine, peer = seconds(ours, 200), seconds(theirs, 200)
        print(f"{name}: {mine * 1e6:.1f} us, {peer / mine:.1f}x PyTorch's speed (target 2x)")


if __name__ == "__main__":
    main()
