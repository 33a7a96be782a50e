"""Imports run one way: a module may import from its own package and from lower layers only."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "cuaccum"
LAYERS = [  # lowest first, as in docs/architecture.md
    {"dlpack", "torch_private", "rules", "signals"},
    {"arrays"},
    {"tables", "outlines"},
    {"backend"},
    {"cpu", "cuda"},
    {"arguments"},
    {"dist"},
    {"grads"},
    {"optim"},
    {"tape", "checkpoint"},
    {"__init__"},
    {"torch", "testing"},
    {"cli"},
    {"__main__"},
]
HEIGHT = {name: height for height, layer in enumerate(LAYERS) for name in layer}
MODULES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts): ast.parse(path.read_bytes())
    for path in PACKAGE.rglob("*.py")
}


def module_of(dotted):
    """The file that holds a dotted name under cuaccum."""
    parts = dotted.split(".")[1:]
    for length in range(len(parts), -1, -1):
        for name in ".".join(parts[:length]), ".".join([*parts[:length], "__init__"]):
            if name in MODULES:
                return name


def imports(statements):
    for node in statements:
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), "imports are absolute"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = (prefix + alias.name for alias in node.names)
            yield from (module_of(name) for name in names if name.split(".")[0] == "cuaccum")


def test_no_module_imports_upwards_or_sideways():
    wrong = [
        f"{module} imports {imported}"
        for module, tree in MODULES.items()
        for imported in imports(ast.walk(tree))
        if (own := module.split(".")[0]) != (other := imported.split(".")[0])
        and HEIGHT[other] >= HEIGHT[own]
    ]
    assert wrong == []
    assert {module.split(".")[0] for module in MODULES} == HEIGHT.keys()


def test_there_is_no_cycle_inside_a_package():
    """Imports inside functions and under TYPE_CHECKING count too."""
    graph = {module: set(imports(ast.walk(tree))) for module, tree in MODULES.items()}
    assert set(TopologicalSorter(graph).static_order()) == MODULES.keys()
