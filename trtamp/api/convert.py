"""`trtamp.convert`."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from typing import Any

from trtamp import conversions
from trtamp.config import configurable
from trtamp.conversions.conversion import Conversion
from trtamp.conversions.driver import Converted, convert_model
from trtamp.errors import InputError
from trtamp.files import PathLike
from trtamp.graph.model import Model
from trtamp.options import ConvertOptions
from trtamp.progress import Progress
from trtamp.torch_export import ModelOrModule, as_onnx


@configurable(ConvertOptions)
def convert(
    model: ModelOrModule,
    output: PathLike | None = None,
    *,
    test_mode: bool = False,
    remove: str | Collection[str] = (),
    fold_bn: bool = False,
    self_fold_bn: bool = False,
    prune: float | str | None = None,
    prune_ops: str | Collection[str] = (),
    batch: int | str | None = None,
    channels_last: bool = False,
    channels_first: bool = False,
    layout_of: str | Collection[str] = (),
    fuse_bn: bool = False,
    passes: Iterable[Conversion | Callable[[Model], Any]] = (),
    progress: bool | Progress = False,
    **options: Any,
) -> Converted:
    """Run the chosen conversions in the order of their keywords, and then `passes`. With none, it makes a copy.

    A plain function in `passes` edits the `Model` that it is given, and is undone if that changes the outputs.
    `options` are the fields of `ConvertOptions`.
    """
    checking = ConvertOptions.of(options)
    if channels_last and channels_first:
        raise InputError("--channels-last and --channels-first undo each other. Choose one.")
    if layout_of and not (channels_last or channels_first):
        raise InputError("--layout-of says what to transpose. Add --channels-last or --channels-first.")
    if prune_ops and prune is None:
        raise InputError("--prune-op says what to prune. Add --prune.")
    if checking.data is None and (checking.samples is not None or checking.preprocess or checking.tokenizer):
        raise InputError("--samples, --preprocess and --tokenizer apply to data, and none is given. Add --data.")
    chosen = [
        test_mode and conversions.to_test_mode(),
        bool(remove) and conversions.remove(remove),
        fold_bn and conversions.fold_bn(),
        self_fold_bn and conversions.self_fold_bn(),
        prune is not None and conversions.prune(prune, prune_ops),
        channels_last and conversions.channels_last(layout_of),
        channels_first and conversions.channels_first(layout_of),
        batch is not None and conversions.rebatch(batch),
        fuse_bn and conversions.fuse_bn(),
    ]
    steps = [*(each for each in chosen if isinstance(each, Conversion)), *map(_as_conversion, passes)]
    origin, checking, _ = as_onnx(model, checking, stages := Progress.of(progress))
    return convert_model(origin, steps, checking, stages, output)


def _as_conversion(given: Conversion | Callable[[Model], Any]) -> Conversion:
    if isinstance(given, Conversion):
        return given
    if not callable(given):
        raise InputError(f"A pass is a Conversion or a function of a model, not {type(given).__name__}.")
    if given in vars(conversions).values():
        raise InputError(f"conversions.{given.__name__} makes a pass. Call it: {given.__name__}().")
    return Conversion(getattr(given, "__name__", "your pass"), given)
