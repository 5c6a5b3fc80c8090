"""Outputs that stay on the GPU, for a later call or another library."""

from __future__ import annotations

import math
import weakref
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from trtamp.runtime.device_arrays import CUDA_DEVICE, DEFAULT_STREAM, DeviceArray, to_capsule
from trtamp.runtime.gpu import Gpu, Stream, grown

_NO_STREAM = -1


@dataclass(eq=False)
class _Block:
    memory: Any
    nbytes: int
    readers: set[int] = field(default_factory=set)
    """The streams on which other libraries may still be reading it."""

    @property
    def is_reusable(self) -> bool:
        """Any other stream may have been destroyed by now, so it cannot be waited for. Freeing waits for them all."""
        return self.readers <= {DEFAULT_STREAM}


class DeviceOutput:
    """An array on the GPU that no later call overwrites. It has DLPack and the CUDA array interface."""

    def __init__(self, gpu: Gpu, stream: Stream, shape: tuple[int, ...], dtype: np.dtype) -> None:
        """Inside `with gpu`. The caller fills it on `stream`, and waits for that."""
        self.shape, self.dtype, self.nbytes = shape, dtype, math.prod(shape) * dtype.itemsize
        self._gpu, self._block = gpu, _block_for(gpu, stream, self.nbytes)
        self.address = int(self._block.memory)
        # Freeing would stall the GPU, and needs a context that the collecting thread may lack.
        weakref.finalize(self, gpu.spare_blocks.append, self._block).atexit = False

    def __dlpack_device__(self) -> tuple[int, int]:
        return CUDA_DEVICE, self._gpu.index

    def __dlpack__(self, *, stream: int | None = None, **_: object) -> object:
        self._block.readers.add(DEFAULT_STREAM if stream in (None, _NO_STREAM) else stream)
        return to_capsule(DeviceArray(self.address, self.shape, self.dtype, DEFAULT_STREAM, self), self._gpu.index)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        self._block.readers.add(DEFAULT_STREAM)
        return {"shape": self.shape, "typestr": self.dtype.str, "data": (self.address, False), "version": 3}

    def numpy(self) -> np.ndarray:
        """A copy on the host."""
        host = np.empty(self.nbytes, np.uint8)
        if self.nbytes:
            with self._gpu:
                self._gpu.cuda.memcpy_dtoh(host, self.address)
        return host.view(self.dtype).reshape(self.shape)

    def __repr__(self) -> str:
        return f"<DeviceOutput {self.dtype} {list(self.shape)} on GPU {self._gpu.index}>"


def _block_for(gpu: Gpu, stream: Stream, nbytes: int) -> _Block:
    """Sizes go up by quarters of a power of two, so that a cache that grows by a token mostly finds a block again."""
    step, spare = 1 << max(nbytes.bit_length() - 3, 0), gpu.spare_blocks
    size = grown(0, -(-nbytes // step) * step)
    for block in [each for each in spare[::-1] if each.nbytes == size and each.is_reusable]:
        try:
            spare.remove(block)
        except ValueError:  # another thread was quicker
            continue
        while block.readers:
            stream.wait_for(block.readers.pop())
        return block
    del spare[:1]  # one for another, so that sizes that have been outgrown do not pile up
    return _Block(gpu.cuda.mem_alloc(size), size)
