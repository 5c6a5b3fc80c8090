"""The options that `polygraphy run` gets through its plugin entry point."""

from __future__ import annotations

from argparse import Namespace
from typing import Any

from polygraphy.logger import G_LOGGER
from polygraphy.tools.args import DataLoaderArgs, ModelArgs
from polygraphy.tools.args.base import BaseRunnerArgs
from polygraphy.tools.script import make_invocable

_PREFIX = "trtamp_"


class TrtampArgs(BaseRunnerArgs):
    """trtamp: compiling the model with trtamp, and running the result."""

    def get_name_opt_impl(self) -> tuple[str, str]:
        return "trtamp", "trtamp"

    def get_extra_help_text_impl(self) -> str:
        return "It runs the engine, or the simulator where there is no GPU; the runner's name says which."

    def add_parser_args_impl(self) -> None:
        add = self.group.add_argument
        add("--trtamp-precision", metavar="TYPE", help="fp16 by default; none runs a typed model as it is")
        add("--trtamp-data", metavar="D", help="real inputs; default: --load-inputs or --data-loader-script")
        add("--trtamp-preprocess", metavar="P", help="for a folder of images")
        add("--trtamp-tokenizer", metavar="T", help="for a file of text")
        add("--trtamp-keep", metavar="PATTERN[=TYPE]", action="append", help="pin these nodes")
        add("--trtamp-tolerance", metavar="T", action="append", help="what the compile must keep to")
        add("--trtamp-shape", dest="trtamp_shapes", metavar="NAME:MIN,OPT,MAX", action="append", help="a profile")
        add("--trtamp-model", metavar="PATH", help="run this output folder, engine or typed ONNX file instead")
        add("--trtamp-simulate", action="store_true", help="simulate, even where there is a GPU")

    def parse_impl(self, args: Namespace) -> None:
        given = (item for item in vars(args).items() if item[0].startswith(_PREFIX) and item[1])
        self.options = {name.removeprefix(_PREFIX): value for name, value in given}

    def add_to_script_impl(self, script: Any) -> None:
        from trtamp.runtime.targets import has_gpu

        options, source = dict(self.options), self.arg_groups[ModelArgs].path
        model, simulate = options.pop("model", None), options.pop("simulate", False)
        if not (simulate or has_gpu()):
            G_LOGGER.warning("There is no GPU, so --trtamp runs the simulator and no engine.")
            simulate = True
        if model and options:
            G_LOGGER.critical(
                "--trtamp-model is already compiled, so the other --trtamp options have no effect. Drop them."
            )
        if options.get("precision") == "none":
            model = source
        script.add_import(imports=["CompiledModel", "TrtampRunner"], frm="trtamp.polygraphy")
        if model is None:
            loader = self.arg_groups[DataLoaderArgs]
            if "data" not in options and not loader.is_using_random_data():  # scales never come from invented inputs
                options["data"] = loader.add_to_script(script)
            if "data" not in options:  # Polygraphy makes the comparison, on its own inputs
                options.setdefault("tolerance", "none")
            model = script.add_loader(
                make_invocable("CompiledModel", source, engine=not simulate, **options), "compiled"
            )
        script.add_runner(make_invocable("TrtampRunner", model, simulate=simulate))


def argument_groups() -> list[TrtampArgs]:
    return [TrtampArgs()]
