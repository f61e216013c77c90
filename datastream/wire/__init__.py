"""Samples as bytes, and a durable queue between rollout workers and trainer ranks. docs/online-rl.md is the guide."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from datastream.wire.client import Client
from datastream.wire.codec import decode, encode
from datastream.wire.protocol import RunEndedError
from datastream.wire.queue_step import QueueStep

__all__ = ["AsyncClient", "Client", "QueueStep", "RunEndedError", "Server", "decode", "encode"]

# These would take a third of the time in which a plain worker starts.
_LOADED_ON_USE = {"AsyncClient": "async_client", "Server": "server"}

if TYPE_CHECKING:
    from datastream.wire.async_client import AsyncClient
    from datastream.wire.server import Server
else:

    def __getattr__(name: str) -> Any:
        if name not in _LOADED_ON_USE:
            raise AttributeError(f"module 'datastream.wire' has no attribute {name!r}")
        return getattr(import_module(f"datastream.wire.{_LOADED_ON_USE[name]}"), name)
