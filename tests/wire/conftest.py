from contextlib import ExitStack

import pytest

from datastream import wire


@pytest.fixture(autouse=True)
def _no_token_from_the_shell(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
    monkeypatch.delenv("DATASTREAM_TOKEN", raising=False)


@pytest.fixture
def serve(tmp_path):
    """Start a server on `tmp_path`, after stopping the one before it, and return a client."""
    with ExitStack() as stack:

        def serve(**options):
            stack.close()
            serve.server = stack.enter_context(wire.Server(tmp_path, **options))
            return stack.enter_context(wire.Client(serve.server.url, options.get("token"), reconnect=5))

        serve.stop = stack.close
        yield serve
