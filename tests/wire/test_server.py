"""Who may talk to a server, and what it does with requests that no `Client` would send."""

import pickle
import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest
from pyarrow import flight

from datastream import open_dataset, wire, write_dataset
from datastream.errors import AlreadyExistsError, ConfigError, QueueError, StorageError
from datastream.wire import access
from tests.wire.helpers import as_user, group, open_step, server_process, step


@pytest.mark.parametrize("token", [None, "secreT", "secret2"])
def test_a_wrong_token_gets_nothing_and_changes_nothing(serve, token):
    client = serve(token="secret")
    client.put(group(0))
    before = step(client, 0, 2), client.counters()
    with wire.Client(serve.server.url, token) as other:
        calls = [lambda: other.put(group(1)), lambda: step(other, 0, 2), lambda: other.release(0)]
        for call in (*calls, other.counters, other.flush):
            with pytest.raises(QueueError, match="refused the token"):
                call()
    with flight.connect(serve.server.url) as bare, pytest.raises(flight.FlightUnauthenticatedError):
        bare.list_actions()
    assert (step(client, 0, 2), client.counters()) == before


def test_both_ends_take_the_token_from_the_environment(serve, monkeypatch):
    monkeypatch.setenv("DATASTREAM_TOKEN", "secret")
    assert serve().counters()["puts"] == 0
    with wire.Client(serve.server.url, "other") as other, pytest.raises(QueueError, match="refused the token"):
        other.counters()


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1"])
def test_any_address_but_loopback_is_refused_without_a_token(tmp_path, monkeypatch, host):
    monkeypatch.delattr("datastream.wire.server.QueueService")  # so that nothing listens even if the rule breaks
    with pytest.raises(ConfigError, match="needs a token"):
        wire.Server(tmp_path, host=host)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("host", ["0.0.0.0", "::"])
def test_any_address_but_loopback_is_refused_without_tls_unless_that_is_asked_for(tmp_path, monkeypatch, run, host):
    monkeypatch.delattr("datastream.wire.server.QueueService")
    with pytest.raises(ConfigError, match=r"unencrypted.*--insecure"):
        wire.Server(tmp_path, host=host, token="secret")
    assert "--insecure" in run("serve", tmp_path, "--host", host, "--token", "secret")[2]
    assert list(tmp_path.iterdir()) == []
    assert access.server_access(host, "secret", insecure=True).token == "secret"


def test_a_default_server_admits_only_its_own_user_also_after_a_restart(serve, monkeypatch, tmp_path_factory):
    client, port = serve(), int(serve.server.url.rsplit(":", 1)[1])
    token = access.token_path().read_text().strip()
    assert (access.token_path().stat().st_mode & 0o777, len(token)) == (0o600, 64)
    with wire.Client(serve.server.url, token) as given:
        serve(port=port)
        given.put(group(0))
    assert client.counters()["puts"] == 1
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("other")))
    with wire.Client(serve.server.url) as other, pytest.raises(QueueError, match="DATASTREAM_TOKEN") as refusal:
        other.counters()
    assert str(access.token_path()) in str(refusal.value)


def test_the_users_token_is_for_loopback_only_and_is_not_used_once_others_can_read_it():
    assert {access.client_token(host) for host in ("127.0.0.1", "localhost", "[::1]")} == {access.user_token()}
    assert {access.client_token(host) for host in ("192.0.2.1", "0.0.0.0", "localhost.example.com")} == {None}
    access.token_path().chmod(0o644)
    with pytest.raises(ConfigError, match="other users have access"):
        access.server_access("127.0.0.1")


def test_a_pickled_step_holds_no_token(serve, monkeypatch):
    client = serve(token="very-secret")
    client.put(group(0))
    pickled = pickle.dumps(open_step(client, 0, 2))
    assert b"very-secret" not in pickled
    with pytest.raises(QueueError, match="refused the token"):
        pickle.loads(pickled)[:]
    assert client.attach(pickle.loads(pickled))[:] == group(0)
    monkeypatch.setenv("DATASTREAM_TOKEN", "very-secret")
    assert (step := pickle.loads(pickled))[:] == group(0)
    assert b"very-secret" not in pickle.dumps(step)


def certificate(folder, name):
    if shutil.which("openssl") is None:
        pytest.skip("openssl is not installed")
    cert, key = folder / f"{name}.pem", folder / f"{name}.key"
    command = f"openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name}".split()
    names = ["-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*command, *names, "-out", cert, "-keyout", key], check=True, capture_output=True)
    return cert, key


def test_tls_serves_only_a_client_that_trusts_the_certificate(tmp_path):
    (cert, key), (other_cert, other_key) = certificate(tmp_path, "own"), certificate(tmp_path, "other")
    with pytest.raises(ConfigError, match="not a PEM certificate and its unencrypted key"):
        wire.Server(tmp_path / "queue", tls_cert=cert, tls_key=other_key)
    with wire.Server(tmp_path / "queue", token="secret", tls_cert=cert, tls_key=key) as server:
        assert server.url.startswith("grpc+tls://127.0.0.1:")
        for url, root in [(server.url, other_cert), (server.url.replace("+tls", ""), None)]:
            with pytest.raises(QueueError, match="cannot reach"):
                wire.Client(url, "secret", tls_root=root, reconnect=0).put(group(1))
        with wire.Client(server.url, "secret", tls_root=cert) as client:
            client.put(group(0))
            assert step(client, 0, 2) == group(0)


PUT = b'{"format_version": 1, "key": "k"}\n'
CONTENT = bytes(wire.encode(group(0)))
BAD_REQUESTS = {
    "truncated or corrupt": ("put", PUT + CONTENT[:-20]),
    "checksum does not match": ("put", PUT + CONTENT.replace(b"g0", b"g1")),
    "the request is damaged": ("put", CONTENT),
    "format version 2": ("put", PUT.replace(b"1", b"2") + CONTENT),
    "batch_size": ("step", b'{"format_version": 1, "step": 0, "batch_size": 0, "policy_version": 0}'),
    "there is no action 'drop'": ("drop", b""),
}


def test_bad_requests_are_refused_and_plain_flight_can_put_and_get(serve):
    client = serve()
    with flight.connect(serve.server.url) as bare:
        for message, action in BAD_REQUESTS.items():
            with pytest.raises(flight.FlightServerError, match=message):
                list(bare.do_action(action, as_user()))
        assert client.counters()["puts"] == 0
        assert [result.body for result in bare.do_action(("put", PUT + CONTENT), as_user())] == [b"true"]
        request = b'{"format_version": 1, "step": 0, "batch_size": 2, "policy_version": 0}'
        reply = b"".join(result.body for result in bare.do_action(("step", request), as_user()))
    assert pa.ipc.open_stream(reply).read_all()["tokens"].to_pylist() == [[0, 0, 7], [0, 1, 7]]


def test_an_exchange_of_record_batches_is_refused_before_arrow_decompresses_them(serve):
    serve()
    table, options = pa.table({"zeros": [0] * 1000}), pa.ipc.IpcWriteOptions(compression="zstd")
    with flight.connect(serve.server.url) as bare:
        writer, _ = bare.do_exchange(flight.FlightDescriptor.for_path("put", PUT), as_user())
        with pytest.raises(flight.FlightServerError, match="a schema without columns"), writer:  # noqa: PT012
            writer.begin(table.schema, options=options)
            writer.write_table(table)


def test_a_second_server_gets_neither_the_folder_nor_the_port(serve, tmp_path, tmp_path_factory):
    client = serve()
    with pytest.raises(StorageError, match="another server is using"):
        wire.Server(tmp_path)
    with pytest.raises(QueueError, match="the port is taken"):
        wire.Server(tmp_path_factory.mktemp("second"), port=int(serve.server.url.rsplit(":", 1)[1]))
    client.put(group(0))
    assert step(client, 0, 2) == group(0)


def test_a_folder_that_holds_something_else_is_left_alone(tmp_path):
    write_dataset(tmp_path / "data", group(0))
    with pytest.raises(AlreadyExistsError, match="a dataset that no queue made"):
        wire.Server(tmp_path / "data")
    with pytest.raises(AlreadyExistsError, match="is not empty"):
        wire.Server(tmp_path)
    (tmp_path / "project" / "queue").mkdir(parents=True)
    with pytest.raises(AlreadyExistsError, match="is not empty"):
        wire.Server(tmp_path / "project")
    assert list(tmp_path.glob("project/**/*")) == [tmp_path / "project" / "queue"]


def test_a_server_that_is_not_there_is_named_and_a_call_that_waits_outlasts_a_restart(tmp_path):
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        port = unanswered.getsockname()[1]
        with pytest.raises(QueueError, match=f"cannot reach grpc://127.0.0.1:{port}. Is `datastream serve` running"):
            wire.Client(f"127.0.0.1:{port}", reconnect=0).counters()
    with wire.Client(f"127.0.0.1:{port}") as client, ThreadPoolExecutor() as pool:
        waiting = pool.submit(step, client, 0, 4, timeout=60)
        for number in range(2):
            with wire.Server(tmp_path, port=port):
                client.put(group(number))
                assert not waiting.done() if number == 0 else waiting.result() == group(0) + group(1)


def test_the_command_prints_its_url_and_leaves_a_whole_dataset_when_it_is_stopped(tmp_path):
    with server_process(tmp_path, 0, "--max-staleness", 1) as (process, url), wire.Client(url) as client:
        client.put(group(0, weight_versions=[1]) + group(1, weight_versions=[2]))
        assert step(client, 0, 2, policy_version=3) == group(1, weight_versions=[2])
        process.terminate()
        assert (url.rsplit(":", 1)[0], process.wait(60)) == ("grpc://127.0.0.1", 0)
    assert len(open_dataset(tmp_path)) == 4
