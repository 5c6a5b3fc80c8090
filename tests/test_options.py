import kit
import pytest

import trtamp
from trtamp.cli.parser import make_parser
from trtamp.flags import Stage
from trtamp.options import CompileOptions, OpLists, TrainOptions, command_line

COMMANDS = {"compile": CompileOptions, "finetune": TrainOptions}


def parsed(command, options):
    arguments = vars(make_parser().parse_args(command_line(command, "m.onnx", options)[1:]))
    return COMMANDS[command].of(
        {name: value for name, value in arguments.items() if name not in ("command", "model", "output")}
    )


def example(option):
    flag = option.flag
    if flag.metavar is None:
        return not option.default
    if flag.parse in (int, float):
        return flag.parse(3)
    special = {"sparsity": "2:4", "fp32_when": [("Resize", "mode", ["cubic", "linear"])]}
    return special.get(option.keyword, "-a b='c" if flag.action == "store" else ["-a b='c", "d"])


@pytest.mark.parametrize(
    ("command", "option"),
    [pytest.param(name, each, id=f"{name} {each.name}") for name, kind in COMMANDS.items() for each in kind.declared()],
)
def test_every_option_survives_its_recorded_command(command, option):
    options = COMMANDS[command](**{option.keyword: example(option)})
    assert options != COMMANDS[command]() and parsed(command, options) == options


@pytest.mark.parametrize(
    ("given", "same"),
    [
        ({"keep": {"a": "fp16"}}, {"keep": "a=fp16"}),
        ({"require": {"int8": 0.5}}, {"require": "int8=0.5"}),
        ({"shapes": {"x": ((1, 2), (3, 2), (4, 2)), "y": (5,)}}, {"shapes": ["x:1x2,3x2,4x2", "y:5"]}),
        ({"deny": iter(["Add"])}, {"deny": "Add"}),
        ({"op_lists": OpLists(low=[], conditional=[])}, {"level": "classes", "low_ops": (), "fp32_when": ()}),
    ],
)
def test_python_spellings_are_recorded_as_flags(given, same):
    assert parsed("compile", CompileOptions(**given)) == CompileOptions(**same)


def test_the_manifest_records_no_reuse():
    source = kit.mlp()
    command = kit.convert(source, data=kit.noise(source), reuse=False).manifest.command
    assert "--no-reuse" in command and "--data=DATA" in command


def test_only_options_that_shape_the_calibration_are_in_its_fingerprint():
    options = CompileOptions(calibrator="max", deny="Add", keep="a", tolerance="sqnr=3", gpu="sm89")
    assert sorted(options.words(Stage.CALIBRATION)) == ["--calibrator=max", "--deny=Add"]


@pytest.mark.parametrize("function", [trtamp.compile, trtamp.build, trtamp.calibrate, trtamp.convert])
def test_a_mistyped_keyword_is_named(function):
    with pytest.raises(trtamp.InputError, match="no option 'sample'\\. Did you mean 'samples'"):
        function(kit.mlp(), sample=3)
