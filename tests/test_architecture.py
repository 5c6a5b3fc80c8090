import ast
import subprocess
import sys
from pathlib import Path

import trtamp

PACKAGE = Path(trtamp.__file__).parent
TIERS = [
    "errors",
    "files flags parallel progress",
    "lazy_arrays numerics options",
    "artifacts config",
    "graph",
    "data rewrites",
    "passes planning lowering runtime",
    "speed verification",
    "ptq reporting serving",
    "conversions debugging pipeline",
    "torch_export",
    "compiler",
    "qat",
    "api",
    "polygraphy",
    "cli",
    "__init__ __main__",
]
TIER = {name: index for index, names in enumerate(TIERS) for name in names.split()}


def imports():
    """Those that run. An annotation may name any type."""
    for path in PACKAGE.rglob("*.py"):
        unit = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        tree = ast.parse(path.read_text())
        tree.body = [
            each for each in tree.body if not (isinstance(each, ast.If) and ast.unparse(each.test) == "TYPE_CHECKING")
        ]
        for each in ast.walk(tree):
            if isinstance(each, ast.ImportFrom):
                yield from ((unit, f"{each.module}.{alias.name}") for alias in each.names)
            elif isinstance(each, ast.Import):
                yield from ((unit, alias.name) for alias in each.names)


def test_imports_point_only_to_earlier_tiers_so_packages_have_no_cycle():
    edges = {(unit, module.split(".")[1]) for unit, module in imports() if module.startswith("trtamp.")}
    edges -= {(unit, "__version__") for unit in TIER}
    wrong = {(unit, target) for unit, target in edges if unit != target and TIER[target] >= TIER[unit]}
    assert edges and not wrong


def test_only_the_runtime_touches_tensorrt_and_only_training_and_export_touch_pytorch():
    roots = {(unit, module.split(".")[0]) for unit, module in imports()}
    assert not {unit for unit, root in roots if root in ("tensorrt", "tensorrt_rtx", "pycuda", "cuda")} - {"runtime"}
    assert not {unit for unit, root in roots if root == "torch"} - {"qat", "torch_export"}


def test_help_loads_no_heavy_library():
    code = "import sys, trtamp.cli; trtamp.cli.parser.make_parser(); print({'numpy', 'onnx', 'pydantic'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_every_public_name_resolves_and_functions_stay_callable():
    assert all(callable(getattr(trtamp, name)) for name in trtamp.__all__)
