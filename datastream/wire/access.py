"""Who may talk to a server: every server has a token, and only loopback goes without TLS unless that is asked for."""

import hmac
import ipaddress
import os
import secrets
import ssl
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from datastream.errors import ConfigError, StorageError

TOKEN_VARIABLE = "DATASTREAM_TOKEN"
_MAX_TOKEN_LENGTH = 1024


@dataclass(frozen=True)
class ServerAccess:
    """Where a server may listen, and what it asks of clients. `server_access` makes one."""

    address: str
    """As in a URL, so an IPv6 address has brackets."""
    token: str = field(repr=False)
    has_tls: bool

    def admits(self, headers: Iterable[str]) -> bool:
        """Tell whether one of a request's `authorization` headers has the token."""
        expected = bearer(self.token).encode()
        return any(hmac.compare_digest(header.encode(errors="replace"), expected) for header in headers)


def server_access(
    host: str,
    token: str | None = None,
    *,
    tls_cert: str | os.PathLike[str] | None = None,
    tls_key: str | os.PathLike[str] | None = None,
    insecure: bool = False,
) -> ServerAccess:
    """Return the rules of a server on `host`, or refuse one that would be open to others or readable on the way."""
    try:
        address = ipaddress.ip_address("127.0.0.1" if host == "localhost" else host)
    except ValueError:
        raise ConfigError(f"host is {host!r}, but it must be an IP address, such as 0.0.0.0 for all of them.") from None
    has_tls = _has_certificate(tls_cert, tls_key)
    token = given_token(token)
    if not address.is_loopback and token is None:
        raise ConfigError(
            f"other machines can reach {host}, so the server needs a token. Set {TOKEN_VARIABLE} here and for clients."
        )
    if not address.is_loopback and not has_tls and not insecure:
        raise ConfigError(
            f"other machines can reach {host}, and without TLS the token and the samples would cross the network "
            "unencrypted. Give --tls-cert and --tls-key. If you trust the network, pass --insecure or insecure=True."
        )
    return ServerAccess(f"[{address}]" if address.version == 6 else str(address), token or user_token(), has_tls)


def client_token(host: str, token: str | None = None) -> str | None:
    """Return the token to send to `host`: the given one, the environment's or, on loopback only, the user's own."""
    token = given_token(token)
    if token is None and is_loopback(host):
        with suppress(StorageError):  # then no server of this user has it either, and the refusal says what to do
            return user_token()
    return token


def refusal(url: str) -> str:
    """Return what to tell a user whose token a server has refused."""
    return (
        f"{url} refused the token. Set {TOKEN_VARIABLE} to the server's. A server that was given none uses the file "
        f"{token_path()} of the user who started it."
    )


def bearer(token: str) -> str:
    """Return the `authorization` header that carries a token."""
    return f"Bearer {token}"


def is_loopback(host: str) -> bool:
    """Tell whether a host is this machine's loopback. No name is looked up, so only `localhost` is trusted."""
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def given_token(token: str | None) -> str | None:
    """Return `token`, or else the environment's, or None."""
    if token is None:
        token = os.environ.get(TOKEN_VARIABLE) or None
    return None if token is None else _checked(token, "the token")


def token_path() -> Path:
    """Return the file of this user's own token."""
    return Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config").expanduser() / "datastream" / "token"


def user_token() -> str:
    """Return this user's own token, which is made at its first use and then kept."""
    path = token_path()
    try:
        if not path.exists():
            _make_token(path)
        status, token = path.stat(), path.read_text(errors="replace").strip()
    except OSError as error:
        raise StorageError(f"cannot keep a token in {path}: {error.strerror}. Set {TOKEN_VARIABLE} instead.") from error
    if status.st_mode & 0o077 or status.st_uid != os.geteuid():
        raise ConfigError(
            f"other users have access to the token in {path}. Delete the file, and a new one is made, or set "
            f"{TOKEN_VARIABLE}."
        )
    return _checked(token, f"the token in {path}")


def _make_token(path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as file:  # which only its owner can read
        file.write(secrets.token_hex(32) + "\n")
        file.flush()
        os.fsync(file.fileno())
        with suppress(FileExistsError):  # of two processes that start together, both use the first one's
            path.hardlink_to(file.name)


def _checked(token: object, name: str) -> str:
    is_text = isinstance(token, str) and all("!" <= character <= "~" for character in token)
    if not is_text or not 0 < len(str(token)) <= _MAX_TOKEN_LENGTH:
        raise ConfigError(f"{name} must be 1 to {_MAX_TOKEN_LENGTH} ASCII characters, with no space or line end.")
    return str(token)


def _has_certificate(cert: str | os.PathLike[str] | None, key: str | os.PathLike[str] | None) -> bool:
    if cert is None and key is None:
        return False
    if cert is None or key is None:
        raise ConfigError("TLS needs both a certificate and its key.")
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(cert, key, password="")  # gRPC would not say why
    except OSError as error:
        raise ConfigError(f"{cert} and {key} are not a PEM certificate and its unencrypted key: {error}.") from None
    return True
