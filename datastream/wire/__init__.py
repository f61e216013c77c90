"""Samples as bytes, and a durable queue between rollout workers and trainer ranks. docs/online-rl.md is the guide."""

from datastream.wire.async_client import AsyncClient
from datastream.wire.client import Client
from datastream.wire.codec import decode, encode
from datastream.wire.protocol import RunEndedError
from datastream.wire.queue_step import QueueStep
from datastream.wire.server import Server

__all__ = ["AsyncClient", "Client", "QueueStep", "RunEndedError", "Server", "decode", "encode"]
