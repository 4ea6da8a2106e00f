"""The package's imports point one way and have no cycle, wherever in a file they stand."""

import ast
from pathlib import Path

import networkx as nx
import pytest

PACKAGE_DIRECTORY = Path(__file__).parents[1] / "influence"
LAYERS = """
    version errors cache runtime compilation kernels options distributed io data validation features preprocessing
    tasks models calibration persistence retrieval inference diffusion evaluation training reporting experiments
    arguments campaigns forecaster inspection api precompile serving demo __init__ cli __main__
""".split()  # noqa: SIM905


def get_module_name(path):
    parts = path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts
    return ".".join(parts).removesuffix(".__init__")


MODULES = {get_module_name(path): path for path in PACKAGE_DIRECTORY.rglob("*.py")}


def find_imports(source):
    """Return the modules of the package that `source` imports, at any depth and in any form."""
    imported = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            imported.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "relative imports are not resolved"
            submodules = [f"{node.module}.{alias.name}" for alias in node.names]
            imported.update(name if name in MODULES else node.module for name in submodules)
        elif isinstance(node, ast.Call) and "import_module" in ast.unparse(node.func):
            imported.update(argument.value for argument in node.args if isinstance(argument, ast.Constant))
    return imported & MODULES.keys()


def get_layer_index(module):
    return LAYERS.index([*module.split("."), "__init__"][1])


IMPORTS = nx.DiGraph({module: find_imports(path.read_text()) - {module} for module, path in MODULES.items()})


def test_each_module_imports_only_its_own_layer_and_earlier_ones():
    upward = [edge for edge in IMPORTS.edges if get_layer_index(edge[1]) > get_layer_index(edge[0])]
    assert upward == []


def test_no_modules_import_each_other_in_a_cycle():
    assert [group for group in nx.strongly_connected_components(IMPORTS) if len(group) > 1] == []


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import influence", "influence"),
        ("from influence import fit", "influence"),
        ("from influence import api", "influence.api"),
        ("def run():\n    import influence.api as api", "influence.api"),
        ("if TYPE_CHECKING:\n    from influence.api import fit", "influence.api"),
        ("importlib.import_module('influence.api')", "influence.api"),
    ],
)
def test_every_form_of_import_is_seen(source, expected):
    assert find_imports(source) == {expected}
