import pytest

from datastream import open_dataset
from datastream.engine import Recorder
from tests.engine.helpers import ScriptedEngine, Servers, listening, save_chat_model


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("chat-model"))


@pytest.fixture
def servers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # for a recorder's default state
    servers = Servers()
    yield servers
    servers.close()


@pytest.fixture
def engine(chat_model):
    return ScriptedEngine(chat_model)


@pytest.fixture
def spy(servers, engine):
    return servers.spy(servers.start(listening(engine.app())).url)


@pytest.fixture
def queue(tmp_path):
    """A queue's URL, and `samples()` for all that it has received."""
    from datastream import wire

    with wire.Server(tmp_path / "queue") as server, wire.Client(server.url) as client:

        def samples():
            client.flush()
            return list(open_dataset(tmp_path / "queue"))

        client.url, client.samples = server.url, samples
        yield client


@pytest.fixture
def recorder(queue, servers, spy):
    return Recorder(servers.recorder(spy.url, queue=queue.url).url)
