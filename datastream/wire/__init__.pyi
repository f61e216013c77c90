from .async_client import AsyncClient as AsyncClient
from .client import Client as Client
from .codec import decode as decode
from .codec import encode as encode
from .protocol import RunEndedError as RunEndedError
from .queue_step import QueueStep as QueueStep
from .server import Server as Server
