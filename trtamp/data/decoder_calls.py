"""From texts to the calls that a decoder with a key-value cache gets, and the profiles that take them."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from trtamp.artifacts.shapes import Profile, ShapeRange
from trtamp.data.batch_layout import Feed, lay_out
from trtamp.data.catalog import Catalog, Contents
from trtamp.data.readers.tokenize import input_roles
from trtamp.data.samples import Prompt, Samples, samples_of
from trtamp.data.spool import Spool
from trtamp.errors import InputError
from trtamp.graph.kv_cache import CacheSlot
from trtamp.graph.model import Model, Variable

DEFAULT_CONTEXT = 1024
MAX_CONTEXT = 2**20
_LONGEST_PAST = 64  # tokens; each decoding call stores its whole cache
_MOST_DECODING_CALLS = 48
_USUAL_PROMPT = 128


def token_inputs(model: Model, cache: Sequence[CacheSlot]) -> list[Variable]:
    return [each for each in model.inputs if all(each is not slot.past for slot in cache)]


def decoder_calls(
    texts: Samples, model: Model, cache: Sequence[CacheSlot], run: Callable[[Feed], Mapping[str, np.ndarray]]
) -> Samples:
    """A prefill of each whole text. Some also give a call that decodes one token, on FP32's cache."""
    roles = input_roles(token_inputs(model, cache))
    ids = next(name for name, role in roles.items() if role == "ids")
    empty = {each.past.name: np.zeros(_cache_shape(each, 0), each.past.dtype) for each in cache}
    # By fingerprint, so that the choice does not depend on the order of the texts.
    decoding = set(texts.drawn(_MOST_DECODING_CALLS).positions.tolist())
    spool, tables, names, prompts = Spool(), [], [], {}
    presents = {each.past.name: each.present for each in cache}

    def add(feed: Feed, name: str) -> None:
        tables.append(
            lay_out(
                model.inputs, spool.append({key: each[None] for key, each in feed.items()}), "The text", one_feed=False
            )
        )
        names.append(name)

    for feed, (position,) in replace(texts, joins=False):
        add(feed | empty, texts.name(position))
        if position in decoding and (length := feed[ids].shape[-1]) > 1:
            past = 1 + zlib.crc32(feed[ids].tobytes()) % min(length - 1, _LONGEST_PAST)
            prompt = {name: each[..., :past] for name, each in feed.items()} | empty
            outputs, prompts[len(tables)] = run(prompt), Prompt(prompt, presents)
            step = {name: each[..., 0 if roles[name] == "mask" else past : past + 1] for name, each in feed.items()}
            step |= {each.past.name: outputs[each.present].astype(each.past.dtype) for each in cache}
            add(step, f"{texts.name(position)}, token {past + 1}")
    calls = samples_of(Contents(tables, Catalog(len(tables), names.__getitem__, decoded=True)))
    return replace(calls, joins=False, prompts=prompts)


def decoder_profiles(model: Model, cache: Sequence[CacheSlot], context: int) -> list[Profile]:
    """One for a prompt with an empty cache, and one for each token after it. Each is for one sequence."""
    usual = min(_USUAL_PROMPT, context - 2)
    # With the new tokens fixed at one, TensorRT-RTX expands each 8-bit weight to FP16 in a kernel of its own.
    return [
        _profile(model, cache, (1, usual, context), (0, 0, 0)),
        _profile(model, cache, (1, 1, 2), (1, usual, context - 2)),
    ]


def covering_profile(model: Model, cache: Sequence[CacheSlot], context: int) -> Profile:
    """One for both kinds of call. Its largest call has a full cache and a whole context of new tokens."""
    return _profile(model, cache, (1, min(_USUAL_PROMPT, context - 2), context), (0, 0, context - 1))


def _profile(model: Model, cache: Sequence[CacheSlot], new: Sequence[int], past: Sequence[int]) -> Profile:
    inputs = token_inputs(model, cache)
    roles = input_roles(inputs)
    shapes = {
        each.name: [
            (*[1] * (len(each.shape or "ab") - 1), count + before * (roles[each.name] == "mask"))
            for count, before in zip(new, past, strict=True)
        ]
        for each in inputs
    }
    shapes |= {each.past.name: [_cache_shape(each, count) for count in past] for each in cache}
    return {name: ShapeRange(min=low, opt=middle, max=high) for name, (low, middle, high) in shapes.items()}


def last_call(model: Model, cache: Sequence[CacheSlot], context: int, past: int) -> Feed:
    """One that decodes the context's last token, with so many tokens in its cache."""
    roles, profile = input_roles(token_inputs(model, cache)), _profile(model, cache, [1] * 3, [past] * 3)
    fills = {name: {"mask": 1, "positions": context - 1}.get(role, 0) for name, role in roles.items()}
    return {each.name: np.full(profile[each.name].max, fills.get(each.name, 0), each.dtype) for each in model.inputs}


def takes_text(model: Model, cache: Sequence[CacheSlot]) -> bool:
    """Whether it is a decoder alone, for one sequence or more of any length."""
    inputs = token_inputs(model, cache)
    try:
        input_roles(inputs)
    except InputError:
        return False
    batches = (each.shape[0] for each in model.inputs if each.shape and len(each.shape) > 1)
    any_length = all(not each.shape or not isinstance(each.shape[-1], int) for each in inputs)
    return bool(cache) and any_length and all(size == 1 or not isinstance(size, int) for size in batches)


def _cache_shape(slot: CacheSlot, tokens: int) -> tuple[int, ...]:
    return tuple(
        tokens if axis == slot.axis else size if isinstance(size, int) else 1
        for axis, size in enumerate(slot.past.shape)
    )
