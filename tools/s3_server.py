"""A real S3 server on loopback, for tests and the soak driver: SeaweedFS, from PATH or from `make tools`."""

import http.client
import http.server
import json
import os
import shutil
import subprocess
import threading
import time
from contextlib import ExitStack, closing
from pathlib import Path

from pyarrow import fs

from tools.ports import reserved_port

PROGRAM = shutil.which("weed") or shutil.which("weed", path=Path(__file__).parent.parent / ".tools" / "bin")
KEY, SECRET, BUCKET = "tester", "a-secret-for-tests", "bucket"


class S3Server:
    """It keeps its ports and its files from one start to the next."""

    def __init__(self, folder: Path) -> None:
        os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
        self._folder = folder
        names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
        self._held = ExitStack()  # for as long as this object lives
        self._ports = {name: self._held.enter_context(reserved_port()) for name in names}
        self.endpoint = f"127.0.0.1:{self._ports['s3.port']}"
        user = {"name": KEY, "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
        (folder / "users.json").write_text(json.dumps({"identities": [user]}))

    def url(self, name: str, secret: str = SECRET) -> str:
        return f"s3://{KEY}:{secret}@{BUCKET}/{name}?region=us-east-1&scheme=http&endpoint_override={self.endpoint}"

    def filesystem(self, endpoint: str | None = None) -> fs.S3FileSystem:
        return fs.S3FileSystem(
            access_key=KEY,
            secret_key=SECRET,
            region="us-east-1",
            scheme="http",
            endpoint_override=endpoint or self.endpoint,
            allow_bucket_creation=True,
            request_timeout=60,  # a busy machine can stall the server for longer than the default of 3 seconds
            retry_strategy=fs.AwsStandardS3RetryStrategy(max_attempts=1),
        )

    def start(self) -> None:
        settings = self._ports | {
            "dir": self._folder,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 64,
            "volume.max": 64,
            "volume.minFreeSpace": 0,
            "s3": "true",
            "s3.config": self._folder / "users.json",
            "s3.port.iceberg": 0,
            "s3.localSocket": "s3.socket",
            "filer.localSocket": "filer.socket",
        }
        command = [PROGRAM, "server", *(f"-{name}={value}" for name, value in settings.items())]
        with (self._folder / "log").open("ab") as log:
            self._process = subprocess.Popen(command, cwd=self._folder, stdout=log, stderr=log)
        deadline = time.monotonic() + 120
        while not self._accepts_writes():
            if self._process.poll() is not None or time.monotonic() > deadline:
                self.kill()
                raise RuntimeError(f"SeaweedFS did not start:\n{(self._folder / 'log').read_text()[-2000:]}")
            time.sleep(0.2)

    def _accepts_writes(self) -> bool:
        try:
            self.filesystem().create_dir(BUCKET)
            with self.filesystem().open_output_stream(f"{BUCKET}/probe") as file:
                file.write(bytes(1 << 16))  # too large to be kept with its name, so it needs a volume
        except OSError:
            return False
        return True

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()


class FailingProxy(http.server.ThreadingHTTPServer):
    """Stands on loopback in front of the server, and answers 503 to chosen requests."""

    def __init__(self, server: S3Server) -> None:
        super().__init__(("127.0.0.1", 0), _Forwarder)
        self.endpoint, self.behind = f"127.0.0.1:{self.server_port}", server.endpoint
        self.fail(())
        threading.Thread(target=self.serve_forever, args=(0.02,)).start()

    def fail(self, numbers, after_effect=False) -> None:
        """Count requests from 1 again. With `after_effect`, the server carries out those that fail."""
        self.requests, self.failing, self.after_effect = 0, numbers, after_effect

    def __exit__(self, *_) -> None:
        self.shutdown()
        self.server_close()


class _Forwarder(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"  # or a client that expects "100 Continue" waits for it

    def _body(self) -> bytes:
        """Return it as it came, in its chunks if it has any."""
        if "chunked" not in self.headers.get("Transfer-Encoding", ""):
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body, size = b"", None
        while size != 0:
            size = int(line := self.rfile.readline(), 16)
            body += line + self.rfile.read(size + len(b"\r\n"))
        return body

    def forward(self) -> None:
        proxy, body = self.server, self._body()
        proxy.requests += 1
        fails = proxy.requests in proxy.failing
        if not fails or proxy.after_effect:
            with closing(http.client.HTTPConnection(proxy.behind, timeout=30)) as connection:
                connection.request(self.command, self.path, body, dict(self.headers))
                answer = connection.getresponse()
                content = answer.read()
        if fails:
            self.send_error(503)
            return
        self.send_response_only(answer.status)
        for name, value in answer.getheaders():
            if name.lower() != "transfer-encoding":
                self.send_header(name, value)
        self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward  # noqa: N815

    def log_message(self, *_) -> None:
        pass
