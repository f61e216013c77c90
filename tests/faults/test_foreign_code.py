"""Files from elsewhere are data. None of them gets to run code."""

import json
import pickle
import re
import shutil
from contextlib import suppress
from pathlib import Path

import pytest
import torch

from datastream import Sample, write_dataset
from tests.conftest import ROOT
from tools.tiny_model import save_model

CHATS = ROOT / "examples" / "chats.jsonl"


def test_only_what_this_program_pickled_is_unpickled():
    loading = re.compile(
        r"(pickle|dill|torch|marshal)\.loads?\(|from (pickle|dill) |Unpickler|allow_pickle(?!=False)|FileSystemReader"
    )
    files = [path for path in (ROOT / "datastream").rglob("*.py") if loading.search(path.read_text())]
    # A file system's client, copied after a fork, and a batch from a loader's own worker.
    assert sorted(path.name for path in files) == ["remote.py", "shared_memory.py"]


@pytest.fixture
def model(tmp_path):
    save_model(tmp_path / "model")
    write_dataset(tmp_path / "data", [Sample([1, 2, 3], 2)])
    return tmp_path / "model"


def commands(model):
    return [
        ("convert", CHATS, "--tokenizer", model, "--out", model.with_name("converted"), "--workers", 1),
        ("train", model.with_name("data"), "--model", model, "--out", model.with_name("run")),
    ]


def test_a_models_own_code_is_not_run(run, model, tmp_path, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda _: "y")
    (model / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    changes = {
        "config.json": {"model_type": "own", "auto_map": {"AutoConfig": "own.A", "AutoModelForCausalLM": "own.B"}},
        "tokenizer_config.json": {"tokenizer_class": "C", "auto_map": {"AutoTokenizer": ["own.C", "own.C"]}},
    }
    for name, change in changes.items():
        (model / name).write_text(json.dumps(json.loads((model / name).read_text()) | change))
    convert, train = commands(model)
    run(*convert)
    assert run(*train)[0] == 1
    assert not (tmp_path / "ran").exists()


def test_pickled_weights_cannot_call_anything(run, model, tmp_path):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    (model / "model.safetensors").unlink()
    torch.save({"weight": Touch()}, model / "pytorch_model.bin")
    with suppress(pickle.UnpicklingError):  # torch's own refusal
        assert run(*commands(model)[1])[0] == 1
    assert not (tmp_path / "ran").exists()


def test_a_template_cannot_reach_python(run, model, tmp_path):
    template = shutil.copy(model / "chat_template.jinja", tmp_path)
    escape = f"{{{{ cycler.__init__.__globals__.os.mkdir({str(tmp_path / 'ran')!r}) }}}}"
    Path(template).write_text(escape + Path(template).read_text())
    status, _, errors = run(*commands(model)[0], "--chat-template", template)
    assert (status, "unsafe" in errors, (tmp_path / "ran").exists()) == (1, True, False)
