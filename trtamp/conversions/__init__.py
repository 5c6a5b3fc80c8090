"""Graph conversions that compose. Give a list of them, and of your own, to `trtamp.convert(model, passes=...)`."""

from trtamp.conversions.catalogue import (
    channels_first,
    channels_last,
    fold_bn,
    fuse_bn,
    prune,
    rebatch,
    remove,
    self_fold_bn,
    to_test_mode,
    unfuse_bn,
)
from trtamp.conversions.conversion import Case, Conversion, Step
from trtamp.graph.model import Builder, Model, Node

__all__ = [
    "Builder",
    "Case",
    "Conversion",
    "Model",
    "Node",
    "Step",
    "channels_first",
    "channels_last",
    "fold_bn",
    "fuse_bn",
    "prune",
    "rebatch",
    "remove",
    "self_fold_bn",
    "to_test_mode",
    "unfuse_bn",
]
