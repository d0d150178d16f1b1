"""Which parts of the package import which, also inside functions."""

import ast
import graphlib
from pathlib import Path

import ragtile

ROOT = Path(ragtile.__file__).parent
# Each part imports only those before it. The empty name is the package's own `__init__`.
ORDER = [
    *("_native", "_tensor", "_ops", "_functional", "_training", "_parallel", "_checkpoints"),
    *("checkpoints", "_stored", "nn", "", "integrations", "_bench", "_cli", "__main__"),
]
FILES = {
    ("ragtile", *path.relative_to(ROOT).with_suffix("").parts): path for path in ROOT.rglob("*.py")
}
MODULES = {*FILES, ("ragtile", "_native")}


def imported_by(path):
    """The name of each module of ours that the file imports, or imports from."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                name = tuple(f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split("."))
                ways = (name, (*name, "__init__"), name[:-1], (*name[:-1], "__init__"))
                if name[0] == "ragtile":
                    yield next(way for way in ways if way in MODULES)


IMPORTS = [(module, other) for module, path in FILES.items() for other in imported_by(path)]


def test_a_part_imports_only_those_before_it():
    def rank(module):
        return ORDER.index(module[1].replace("__init__", ""))

    assert not [(module, other) for module, other in IMPORTS if rank(other) > rank(module)]


def test_no_modules_or_folders_import_each_other():
    for name_of in (lambda module: module, lambda module: module[:-1]):
        graph = graphlib.TopologicalSorter()
        for pair in IMPORTS:
            # The top folder's files are at several levels, which the other test checks.
            module, other = (each if len(each) == 2 else name_of(each) for each in pair)
            if module != other:
                graph.add(module, other)
        assert list(graph.static_order())


def test_the_integrations_use_public_names():
    used = {other[1] for module, other in IMPORTS if module[1] == "integrations"}
    assert used == {"__init__", "nn", "checkpoints", "integrations"}


def test_the_checkpoints_do_not_import_transformers():
    for path in (ROOT / "_checkpoints").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert "transformers" not in ast.unparse(node), path
