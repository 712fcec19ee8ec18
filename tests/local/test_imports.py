"""Imports run one way: a module imports from its own layer and from those below, and never in a circle."""

import ast
import graphlib
import re
from importlib.util import resolve_name
from pathlib import Path

import pytest

PACKAGE = "deepspeed_ext"
ROOT = Path(__file__).parents[2]
# From the bottom up. "" is the package's own __init__.py, which offers the public names.
LAYERS = [
    *"log errors _torch patching lazy ops compat config comm reduction gradients optim per_sample monitor".split(),
    *"zero3 checkpoint training runtime integrations entry".split(),
    "",
    *"verify plan run doctor cli __main__".split(),
]


def imports_of(sources):
    """The package's modules that each module imports, also inside a function or under TYPE_CHECKING."""
    names = {path: path.removesuffix(".py").removesuffix("/__init__").replace("/", ".") for path in sources}
    modules, graph = set(names.values()), {}
    for path, source in sources.items():
        imported = graph[names[path]] = set()
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                imported.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                base = resolve_name("." * node.level + (node.module or ""), path.rpartition("/")[0].replace("/", "."))
                imported.update(name if (name := f"{base}.{each.name}") in modules else base for each in node.names)
        imported &= modules - {names[path]}
    return graph


def layer_of(module):
    return LAYERS.index("__main__" if module.endswith("__main__") else module.partition(".")[2].partition(".")[0])


def upward_imports(graph):
    return sorted((module, other) for module in graph for other in graph[module] if layer_of(other) > layer_of(module))


def cycle_in(graph):
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return []


@pytest.fixture(scope="module")
def graph():
    return imports_of({path.relative_to(ROOT).as_posix(): path.read_text() for path in (ROOT / PACKAGE).rglob("*.py")})


def test_no_module_imports_from_a_higher_layer(graph):
    assert upward_imports(graph) == []


def test_no_modules_import_each_other(graph):
    assert cycle_in(graph) == []


@pytest.mark.parametrize(
    "source",
    [
        "from ..runtime.engine import Engine",
        "from ..runtime import engine",
        "import deepspeed_ext.runtime.engine",
        "def late():\n from ..runtime.engine import Engine",
        "if TYPE_CHECKING:\n from ..runtime.engine import Engine",
    ],
)
def test_a_planted_import_is_found(source):
    planted = imports_of({f"{PACKAGE}/comm/ops.py": source, f"{PACKAGE}/runtime/engine.py": "from ..comm import ops"})
    assert upward_imports(planted) == [(f"{PACKAGE}.comm.ops", f"{PACKAGE}.runtime.engine")]
    assert set(cycle_in(planted)) == planted.keys()


def test_training_reaches_the_engine_only_through_named_methods_of_the_adapter():
    sources = (path for path in (ROOT / PACKAGE / "training").glob("*.py") if path.name != "adapter.py")
    assert [path.name for path in sources if re.search(r"(?<!op)\.engine\b|live_engines", path.read_text())] == []
