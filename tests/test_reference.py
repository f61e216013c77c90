"""The reference page says what the code says."""

import ast
from importlib import import_module

import pytest

from tools import export_reference


def test_the_page_is_up_to_date_and_each_public_name_has_a_docstring():
    assert export_reference.PAGE.read_text(encoding="utf-8") == export_reference.page(), "Run `make reference`."


@pytest.mark.parametrize("title", ["datastream", "datastream.train", "datastream.wire", "datastream.interop.slime"])
def test_a_section_has_the_names_and_docstrings_that_an_import_gives(title):
    module = import_module(title)
    section = export_reference.page().split(f"\n## {title}\n\n")[1].split("\n\n")[0]
    for line, name in zip(section.splitlines(), module.__all__, strict=True):
        assert line.startswith(f"- `{name}`: ")
        assert " ".join(getattr(module, name).__doc__.split()).startswith(line.split(": ", 1)[1])


@pytest.mark.parametrize("definition", ["def bare(): pass", "class bare(ValueError): pass", "bare = 1"])
def test_a_public_name_without_a_docstring_is_an_error(definition, monkeypatch):
    module = ast.parse(f'"""A module."""\n__all__ = ["bare"]\n{definition}')
    monkeypatch.setattr(export_reference, "modules", lambda: {"package": module})
    with pytest.raises(ValueError, match=r"package\.bare is public, but has no docstring"):
        export_reference.page()
