"""Imports run one way, in the order of the table in docs/architecture.md."""

import ast
import re
from pathlib import Path

from support import ROOT

PACKAGE = ROOT / "fastseg"


def listed():
    text = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    table = text.partition("## Modules")[2].partition("\n## ")[0]
    return re.findall(r"`(.+?)`", "".join(re.findall(r"^\|.+?\|", table, re.MULTILINE)))


def imports(path):
    """What the file takes from the package, anywhere in it, as paths inside the package."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        match node:
            case ast.ImportFrom(module, aliases, level):
                start = path.relative_to(ROOT).parents[level - 1] if level else Path()
                names = [start.joinpath(*(module or "").split("."), alias.name) for alias in aliases]
            case ast.Import(aliases):
                names = [Path(*alias.name.split(".")) for alias in aliases]
            case _:
                continue
        yield from (name.relative_to("fastseg") for name in names if name.parts[0] == "fastseg")


def test_the_table_lists_only_modules():
    paths = [PACKAGE / (name if name.endswith("/") else f"{name}.py") for name in listed()]
    assert [path for path in paths if not path.exists()] == []


def test_a_module_imports_only_from_those_before_it():
    order = [Path(name) for name in ("__version__", "_native", *listed(), "__init__", "__main__")]

    def rank(module):
        entry = next((entry for entry in (module, *module.parents) if entry in order), None)
        assert entry, f"the table lacks {module}"
        return order.index(entry)

    files = {*PACKAGE.rglob("*.py"), *(PACKAGE / "kernels").glob("*.py")}
    ranks = {path: rank(path.relative_to(PACKAGE).with_suffix("")) for path in files}
    assert [(path, used) for path in files for used in imports(path) if rank(used) > ranks[path]] == []
