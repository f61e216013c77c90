"""What the recorder needs from the served model's own files. They are loaded only for images, routing or a dataset."""

import asyncio
from pathlib import Path

import msgspec

from datastream.engine.engines import PROBE_TEXT, Engine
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

    async def origin(self, engine: Engine) -> Origin:
        """Return the tokenizer's identity. A dataset without one could be trained with any vocabulary."""
        from datastream.convert.chat.tokenizer import load_tokenizer
        from datastream.convert.converter import origin_of

        try:
            tokenizer = await asyncio.to_thread(load_tokenizer, self._name)
        except DatastreamError as error:
            raise ConfigError(f"a dataset needs the model's tokenizer, which --tokenizer can name: {error}") from None
        # An engine can be started with another tokenizer than its model's, and its paths are of its own machine.
        ours = tokenizer.encode(PROBE_TEXT, add_special_tokens=False)
        if not self._is_given and await engine.probe_ids() not in (None, ours):
            raise ConfigError(f"{engine.url} gives other ids than {self._name!r:.80}. Name its own with --tokenizer.")
        return origin_of(tokenizer, None)
