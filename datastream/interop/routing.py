"""The experts that an engine sent each token to, as a channel."""

import base64
import io
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from datastream.errors import ConfigError, SampleError
from datastream.interop.incoming import field
from datastream.sample.channel import ROUTED_EXPERTS, Channel
from datastream.sample.values import as_numbers, cast_values

__all__ = ["routing_channel"]

_NPY_MAGIC = b"\x93NUMPY"


def routing_channel(config: Any) -> Channel:
    """Return the declaration of `routed_experts` for a model.

    It has the smallest dtype that the model's count of experts allows.

    Args:
        config: The model's transformers configuration, or its `config.json` as a dictionary.
    """
    config = field(config, "text_config") or config
    layers, chosen = field(config, "num_hidden_layers"), field(config, "num_experts_per_tok")
    count = field(config, "num_experts", "num_local_experts", "n_routed_experts")
    if not all(isinstance(number, int) and number > 0 for number in (layers, chosen, count)):
        raise ConfigError("the model's configuration does not give its layers, its experts and num_experts_per_tok.")
    dtype = np.min_scalar_type(-count)  # it then holds -1, and the last expert's number
    return Channel(ROUTED_EXPERTS, dtype, (layers, chosen), fill=-1, span="tokens", describes="input")


def read_routing(routes: Any, length: int, channel: Channel | None) -> NDArray[Any]:
    """Return an engine's routing for `length` tokens. The last was never an input, so it gets -1."""
    if channel is None:
        raise SampleError(
            "the response has routed_experts. To read them, pass routing=routing_channel(config), with the model's "
            "configuration, from datastream.interop.routing."
        )
    shape = (length - 1, *channel.shape)
    array = _decoded(routes, shape) if isinstance(routes, str) else as_numbers(ROUTED_EXPERTS, routes)
    if array.shape != shape:
        raise SampleError(f"routed_experts has the shape {array.shape}, but this model and these tokens need {shape}.")
    return np.concatenate([cast_values(channel, array, length - 1), channel.filled(1)])


def _decoded(text: str, shape: tuple[int, ...]) -> NDArray[Any]:
    """vLLM sends a file of NumPy's, and SGLang bare numbers with no shape."""
    try:
        content = base64.b64decode(text)
        if content.startswith(_NPY_MAGIC):
            return np.asarray(np.load(io.BytesIO(content), allow_pickle=False))
        numbers = np.frombuffer(content, "<i4")
    except ValueError as error:
        raise SampleError(f"routed_experts cannot be decoded: {error}.") from None
    return numbers.reshape(shape) if len(numbers) == math.prod(shape) else numbers
