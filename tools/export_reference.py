"""Write docs/reference.md from each `__all__` and `__init__.pyi`: python -m tools.export_reference.

It reads the source and imports nothing. So it needs no optional package, and finds the docstrings of constants too.
"""

import ast
import re
from functools import cache
from itertools import pairwise
from pathlib import Path

ROOT = Path(__file__).parent.parent
SOURCE = ROOT / "datastream"
PAGE = ROOT / "docs" / "reference.md"
INTRODUCTION = "# Reference\n\n`make reference` writes this page from the docstrings. `help(name)` shows all of one."


@cache
def modules():
    """Return the syntax tree of each module by its name, with the package itself first."""
    paths = [*SOURCE.rglob("*.py"), *SOURCE.rglob("*.pyi")]  # a stub takes its module's place
    by_name = {".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path for path in paths}
    return {name: ast.parse(by_name[name].read_bytes()) for name in sorted(by_name)}


def assigned_name(statement):
    match statement:
        case ast.Assign(targets=[ast.Name(name)]) | ast.AnnAssign(target=ast.Name(name)):
            return name
    return None


def public_names(module):
    values = {assigned_name(statement): statement.value for statement in module.body if assigned_name(statement)}
    if "__all__" in values:
        return ast.literal_eval(values["__all__"])
    in_stub = (statement for statement in module.body if isinstance(statement, ast.ImportFrom) and statement.level)
    return sorted(alias.name for statement in in_stub for alias in statement.names)


def docstring(title, name):
    """Return the docstring of a name that a module defines or imports, or None if it has none."""
    module = modules()[title]
    for statement, following in reversed(list(pairwise([*module.body, None]))):  # overloads come before their function
        if isinstance(statement, ast.FunctionDef | ast.ClassDef) and statement.name == name:
            return ast.get_docstring(statement)
        if assigned_name(statement) == name and isinstance(following, ast.Expr):
            return ast.literal_eval(following.value)
    for node in ast.walk(module):
        for alias in node.names if isinstance(node, ast.ImportFrom) else ():
            if (alias.asname or alias.name) == name:
                return docstring(f"{title}.{node.module}" if node.level else node.module, alias.name)
    return None


def first_sentence(text):
    paragraph = " ".join(text.split("\n\n")[0].split())
    return re.split(r"(?<=\.) ", paragraph)[0]


def entry(title, name):
    text = docstring(title, name)
    if not text:
        raise ValueError(f"{title}.{name} is public, but has no docstring.")
    return f"- `{name}`: {first_sentence(text)}"


def page():
    """A name that several modules have is described under the first."""
    paragraphs, described = [INTRODUCTION], set()
    for title, module in modules().items():
        entries = {name: entry(title, name) for name in public_names(module)}
        if not entries:
            continue
        new = [line for line in entries.values() if line not in described]
        repeated = [f"`{name}`" for name, line in entries.items() if line in described]
        if repeated:
            new.append(f"- As above: {', '.join(repeated)}")
        paragraphs += [f"## {title}", "\n".join(new)]
        described.update(entries.values())
    return "\n\n".join(paragraphs) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
