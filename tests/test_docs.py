"""The manual's Python and its recipes run, and its links lead somewhere."""

import json
import re
import shlex

import msgspec
import pytest
import torch

from datastream.convert.read import stored
from datastream.sample.index import IMAGE_INDEX_SCHEMA
from datastream.sample.schema import RECORD_FIELDS, SchemaMetadata
from datastream.sample.source_records import SourceRecord
from datastream.store.manifest import Manifest
from datastream.store.record_files import KEYS_SCHEMA, RECORDS_SCHEMA
from datastream.wire import protocol, step_index
from datastream.wire.actions import ACTIONS
from datastream.wire.provenance import WireProvenance
from tests.conftest import ROOT
from tests.images import drawn, save_processor
from tests.vision import vision_model
from tools.tiny_model import save_model

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^(<!-- not run: .+ -->\n)?```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def runnable_blocks(page):
    text = page.read_text()
    # Blank lines in front, so that a traceback gives the line of the page.
    return ["\n" * text.count("\n", 0, block.start(2)) + block[2] for block in BLOCK.finditer(text) if not block[1]]


def example_model():
    """Run the block that the manual's pages refer to. Only `model` comes back, so a page needs its own imports."""
    section = (ROOT / "docs" / "concepts.md").read_text().split("\n## A model for the examples\n")[1]
    names = {}
    exec(BLOCK.search(section)[2], names)
    return names["model"]


@pytest.mark.parametrize("page", list(filter(runnable_blocks, PAGES)), ids=lambda page: page.name)
def test_the_code_on_a_page_runs_from_top_to_bottom(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)  # whatever has run before
    names = {"__name__": "page", "model": example_model()}
    for block in runnable_blocks(page):
        exec(compile(block, str(page), "exec"), names)


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_is_in_the_readme_and_links_to_files_and_headings_that_exist(page):
    assert page == PAGES[0] or f"(docs/{page.name})" in PAGES[0].read_text()
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_specification_names_every_field_column_action_and_error():
    messages = [kind for kind in vars(protocol).values() if isinstance(kind, type) and issubclass(kind, msgspec.Struct)]
    files = [Manifest, SchemaMetadata, stored._StoredContent, WireProvenance, step_index._IndexNotes]
    columns = [*RECORD_FIELDS, *IMAGE_INDEX_SCHEMA, *KEYS_SCHEMA, *RECORDS_SCHEMA, *step_index._COLUMNS]
    names = {*ACTIONS, *map(bytes.decode, protocol.ERRORS), *(column.name for column in columns)}
    _, structs = msgspec.json.schema_components([*messages, *files])
    for struct in structs.values():
        names.update(struct.get("properties", ()))
    names.update(SourceRecord.__struct_fields__)

    quoted = " ".join(re.findall(r"`([^`]+)`", prose(ROOT / "docs" / "format.md")))
    assert names - set(re.findall(r"\w+", quoted)) == set()


@pytest.mark.parametrize("title", ["SFT", "Preferences", "RL", "Images"])
def test_a_recipe_trains_a_tiny_model(title, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    section = (ROOT / "docs" / "recipes.md").read_text().split(f"\n## {title}\n")[1].split("\n## ")[0]
    records, commands = (re.search(f"```{kind}\n(.*?)```", section, re.DOTALL)[1] for kind in ("json", "sh"))
    (tmp_path / re.search(r"`(\w+\.jsonl)`", section)[1]).write_text(records)
    for seed, name in enumerate(re.findall(r"\w+\.png", records)):
        (tmp_path / name).write_bytes(drawn(seed))
    if title == "Images":
        vision_model("idefics3").save_pretrained("tiny")
        save_processor("idefics3", tmp_path / "tiny")
    else:
        save_model("tiny")

    for command in re.sub(r"HuggingFaceTB/\S+", "tiny", commands).splitlines():
        status, _, messages = run(*shlex.split(command)[1:])
        assert status == 0, messages
        assert "warning" not in messages
    (metrics,) = tmp_path.glob("*/metrics.jsonl")
    assert json.loads(metrics.read_text().splitlines()[0])["grad_norm"] > 0
