import gc
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tools.ports import reserved_port

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

ROOT = Path(__file__).parent.parent


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks through all that the tests have imported


@pytest.fixture
def port():
    with reserved_port() as reserved:
        yield reserved


@pytest.fixture(scope="session")
def corpus():
    path = ROOT.parent / "shared" / "corpus"
    if not path.is_dir():
        pytest.skip("the corpus of real data is not beside the checkout")
    return path


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """The folder for downloaded shards, so that no test uses the user's own."""
    path = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("DATASTREAM_CACHE_DIR", str(path))
    return path


@pytest.fixture(autouse=True, scope="session")
def _own_settings(tmp_path_factory):
    """So that no test reads or makes the user's own token."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
        yield


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    from tools import s3_server

    if s3_server.PROGRAM is None:
        pytest.skip("SeaweedFS is not installed: run `make tools`")
    server = s3_server.S3Server(tmp_path_factory.mktemp("s3"))
    server.start()
    yield server
    server.kill()


@pytest.fixture(scope="session")
def smollm():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture
def run(capsys):
    """Run the command line in this process, and return its status, stdout and stderr."""
    from datastream.cli import main

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stopped:
            main(list(map(str, arguments)))
        return stopped.value.code, *capsys.readouterr()

    return run
