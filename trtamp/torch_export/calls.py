"""Calls a module as an engine is called: named arrays in, and named arrays out."""

from __future__ import annotations

import copy
import dataclasses
import inspect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from trtamp.data.batch_layout import Feed
from trtamp.errors import InputError, one_line


class ModuleFails(InputError):
    """The module raises on these inputs."""


class Forward:
    """The parameters of a module's `forward`."""

    def __init__(self, module: torch.nn.Module) -> None:
        found = inspect.signature(module.forward).parameters.values()
        named = [each for each in found if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        self.names = [each.name for each in named]
        self.required = [each.name for each in named if each.default is each.empty]
        self.takes_more = any(each.kind == each.VAR_POSITIONAL for each in found)
        self.takes_any_name = any(each.kind == each.VAR_KEYWORD for each in found)
        self.keywords = [each.name for each in named if each.kind != each.POSITIONAL_ONLY]

    def first(self, count: int) -> list[str]:
        return [*self.names, *(f"input_{index}" for index in range(len(self.names), count))][:count]

    def arguments(self, tensors: Mapping[str, Any]) -> tuple[Sequence[Any], dict[str, Any]]:
        # A key-value cache is an object, which no engine returns.
        settings = {"use_cache": False} if "use_cache" in self.keywords else {}
        if set(tensors) <= set(self.keywords):
            return (), {**settings, **tensors}
        if list(tensors) == self.first(len(tensors)):
            return list(tensors.values()), settings
        if self.takes_any_name and set(self.required) <= set(tensors):
            return (), {**settings, **tensors}
        # The data's names are not the parameters', so it is one array, or a dict that the module takes whole.
        return list(tensors.values()) if len(tensors) == 1 else [dict(tensors)], settings


class Flat(torch.nn.Module):
    """Takes one list of tensors, and returns one."""

    def __init__(self, module: torch.nn.Module, names: Sequence[str]) -> None:
        super().__init__()
        self.module, self.names, self.signature = module, list(names), Forward(module)
        self.training = False

    def named_outputs(self, tensors: Sequence[Any]) -> list[tuple[str, Any]]:
        arguments, keywords = self.signature.arguments(dict(zip(self.names, tensors, strict=True)))
        return list(_tensors_in(self.module(*arguments, **keywords), ""))

    def forward(self, tensors: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(tensor for _, tensor in self.named_outputs(tensors))

    def tensors(self, feed: Feed) -> list[Any]:
        return [torch.tensor(feed[name]) for name in self.names]  # copies, which the module may write to

    def run(self, feed: Feed) -> dict[str, np.ndarray]:
        try:
            found = self.named_outputs(self.tensors(feed))
            outputs = {name + "_output" * (name in feed): tensor.detach().numpy().copy() for name, tensor in found}
        except MemoryError:
            raise
        except Exception as error:  # the user's own code
            raise ModuleFails(
                f"The module fails on {shapes_text(feed)}: {type(error).__name__}: {one_line(error, 240)}. Give data "
                "as its forward takes it, with the samples along the first axis."
            ) from error
        if not outputs:
            raise InputError("The module returns no tensor. Wrap it in one that returns a tensor, a tuple or a dict.")
        return outputs


def shapes_text(feed: Feed) -> str:
    return ", ".join(f"{name} {array.dtype}{list(array.shape)}" for name, array in feed.items())


@contextmanager
def for_inference(given: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """The module in evaluation mode, in FP32 and on the CPU. The user's own is left as it was."""
    module = getattr(given, "_orig_mod", given)  # of torch.compile
    if isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        module = module.module
    if isinstance(module, torch.jit.ScriptModule):
        raise InputError(
            "A TorchScript module needs PyTorch's older exporter. Export it with "
            '`torch.onnx.export(module, (example,), "model.onnx", dynamo=False)`, and give that file.'
        )
    stored = itertools.chain(module.parameters(), module.buffers())
    if any(not each.is_cpu or (each.is_floating_point() and each.dtype != torch.float32) for each in stored):
        module = copy.deepcopy(module).cpu().float()
    modes = [(each, each.training) for each in module.modules()]
    try:
        with torch.no_grad():
            yield module.eval()
    finally:
        for each, training in modes:
            each.training = training


def _tensors_in(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Anything else, such as None, is passed over."""
    parts: Mapping[Any, Any] = {}
    if isinstance(value, torch.Tensor):
        yield name or "output", value
    elif isinstance(value, Mapping):
        parts = value
    elif isinstance(value, tuple) and hasattr(value, "_asdict"):
        parts = value._asdict()
    elif isinstance(value, list | tuple):
        name, parts = name or "output", dict(enumerate(value))
    elif dataclasses.is_dataclass(value):
        parts = {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
    for key, part in parts.items():
        yield from _tensors_in(part, f"{name}_{key}" if name else str(key))
