"""Which batch sizes an engine takes, and whether samples that share a call leave each other alone."""

from __future__ import annotations

from collections.abc import Mapping

from trtamp.artifacts.manifest import Manifest
from trtamp.artifacts.shapes import Profile
from trtamp.graph.model import Variable
from trtamp.serving.io_spec import TensorSpec


def variables(specs: Mapping[str, TensorSpec]) -> list[Variable]:
    return [Variable(name, spec.dtype, spec.shape) for name, spec in specs.items()]


def batch_range(profile: Profile, batched: set[str]) -> range:
    """Empty where the profile leaves the batch open."""
    spans = [profile[name] for name in batched if name in profile]
    return range(max(each.min[0] for each in spans), min(each.max[0] for each in spans) + 1) if spans else range(0)


def why_not_joined(manifest: Manifest | None, vouched: bool = False) -> str | None:
    """Why samples must not share a call. A user may vouch for rows that are unknown or meet only slightly."""
    batching = manifest.batching if manifest else None
    if batching is None:
        return None if vouched else "it is not known whether the samples of a batch affect each other"
    return None if vouched and batching.slight else batching.mixing
