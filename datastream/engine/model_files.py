"""What the recorder needs from the served model's own files. They are loaded only for images, routing or a dataset."""

import asyncio
from pathlib import Path

import msgspec

from datastream.engine.sync import LOG
from datastream.errors import ConfigError, DatastreamError, EngineError
from datastream.interop.routing import routing_channel
from datastream.sample.channel import Channel
from datastream.sample.images.settings import ImageSettings
from datastream.sample.origin import Origin


class ModelFiles:
    def __init__(self, given: str | None, served: str) -> None:
        """`given` is the user's name for the model, and `served` the folder or name that the engine reports."""
        self._name, self._is_given = given or served, given is not None
        self._image_settings: ImageSettings | None = None
        self._routing: Channel | None = None
        self._loading = asyncio.Lock()

    async def image_settings(self) -> ImageSettings:
        async with self._loading:
            if self._image_settings is None:
                self._image_settings = await asyncio.to_thread(self._load_image_settings)
        return self._image_settings

    def _load_image_settings(self) -> ImageSettings:
        from datastream.convert.chat.tokenizer import load_tokenizer
        from datastream.convert.chat.vision import load_vision

        try:
            return load_vision(load_tokenizer(self._name)).settings
        except DatastreamError as error:
            raise ConfigError(f"images need the model's processor, which --tokenizer can name: {error}") from None

    async def routing(self) -> Channel:
        async with self._loading:
            if self._routing is None:
                self._routing = await asyncio.to_thread(self._load_routing)
        return self._routing

    def _load_routing(self) -> Channel:
        from huggingface_hub import hf_hub_download

        try:
            path = Path(self._name, "config.json")
            if not path.is_file():
                path = Path(hf_hub_download(self._name, "config.json"))
            return routing_channel(msgspec.json.decode(path.read_bytes()))
        except Exception as error:  # the Hub's client raises many kinds
            raise EngineError(f"routing needs the model's config.json, which --tokenizer can name: {error}") from None

    def origin(self) -> Origin | None:
        """Return the tokenizer's identity, if it was named or is on this machine."""
        if not self._is_given and not _is_at_hand(self._name):
            LOG.warning(
                "the dataset will not say which tokenizer made it. To have that checked later, give --tokenizer."
            )
            return None
        from datastream.convert.chat.tokenizer import load_tokenizer
        from datastream.convert.converter import origin_of

        return origin_of(load_tokenizer(self._name), None)


def _is_at_hand(name: str) -> bool:
    from huggingface_hub import try_to_load_from_cache

    try:
        return Path(name, "tokenizer.json").is_file() or isinstance(try_to_load_from_cache(name, "tokenizer.json"), str)
    except (OSError, ValueError):  # it is neither a folder nor a name on the Hub
        return False
