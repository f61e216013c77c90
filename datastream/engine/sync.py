"""Keeping track of the weights that an engine serves, and loading each version that a trainer publishes."""

import asyncio
import logging
import os
import secrets
import shutil
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import filelock
import msgspec
import xxhash

from datastream.engine.engines import LONGEST_CALL, Engine, ServedWeights, UnreachableEngineError, connect, new_session
from datastream.errors import ConfigError, EngineError, FormatError
from datastream.train.saving.weights import numbered, numbers_in

LOG = logging.getLogger("datastream.engine")

# Seconds.
_LOOK_AT_FOLDER_EVERY = 0.05
_LOOK_AT_ENGINE_EVERY = 1.0
_TIME_TO_ARRIVE = 10.0  # for a call that the engine has accepted to show in its count of calls


class EngineWatcher:
    """Knows which weights an engine serves. Something else loads them, if anything does."""

    def __init__(self, engine: Engine, temperature: float | None = None, follows_adapters: bool = True) -> None:
        """Unless it `follows_adapters`, one that `sync` has loaded, perhaps for an earlier run, is left alone."""
        self.engine, self._asked_temperature, self._follows_adapters = engine, temperature, follows_adapters
        self.temperature = temperature or 1.0
        self.weights = ServedWeights()
        self.outage: str | None = None
        """Why the engine could not be reached, unless it has answered since."""

    async def start(self) -> None:
        if self.temperature != 1:
            await self.engine.check_log_probs_follow_temperature()
        await self.look_again()

    async def run(self, stop: asyncio.Event) -> None:
        while not await is_set_within(stop, _LOOK_AT_ENGINE_EVERY):
            await self.look_again()

    async def look_again(self) -> None:
        try:
            found = await self.engine.served_weights()
        except EngineError as error:
            self.note_outage(error)
            return
        if found.adapter is not None and not self._follows_adapters:
            found = ServedWeights()
        if found.version != self.weights.version and found.version is not None:
            LOG.info("%s has version %d from `datastream sync`", self.engine.url, found.version)
        self.weights, self.outage = found, None

    def note_outage(self, error: EngineError) -> None:
        if self.outage is None:
            LOG.warning("%s", error)
        self.outage = str(error)

    async def ready(self) -> None:
        """Return once a call would be sampled with `weights`."""


class WeightSync(EngineWatcher):
    """Loads the newest version in a folder into one engine, and again if the engine restarts.

    The engine is given a folder of hard links under `serving/`, so the trainer may delete its own versions at any time.
    """

    def __init__(self, engine: Engine, folder: Path, temperature: float | None = None, is_sampled: bool = True) -> None:
        """Unless `is_sampled`, nobody samples through this process, and so the temperature is not its concern."""
        super().__init__(engine, temperature)
        self._published = folder.absolute()
        self._serving = self._published / "serving" / xxhash.xxh32_hexdigest(engine.url.encode())
        self._lock = filelock.FileLock(self._serving / ".lock", timeout=0, thread_local=False)
        self._is_sampled = is_sampled
        self._is_loaded = False
        self._in_use: list[Path] = []
        self._unused_since: dict[Path, float] = {}

    async def look_again(self) -> None:
        before = self.weights
        try:
            found = await self.engine.served_weights()
        except EngineError as error:
            self.note_outage(error)
            return
        self.outage = None
        # The version of whole weights is unknown in an engine that does not tell it.
        if found != before and before is self.weights and (before.adapter or self.engine.tells_version):
            self._is_loaded = False

    def note_outage(self, error: EngineError) -> None:
        super().note_outage(error)
        self._is_loaded = False  # it may come back with the weights that it started with

    async def ready(self) -> None:
        while not self._is_loaded:
            if self.outage is not None:
                raise UnreachableEngineError(self.outage)
            await asyncio.sleep(_LOOK_AT_FOLDER_EVERY)

    async def run(self, stop: asyncio.Event) -> None:
        """It stops between two loads, so that no engine is left paused."""
        if not numbers_in(self._published):
            LOG.info("waiting for the trainer to publish weights in %s", self._published)
        next_look = 0.0
        try:
            while not await is_set_within(stop, _LOOK_AT_FOLDER_EVERY):
                try:
                    if time.monotonic() >= next_look:
                        next_look = time.monotonic() + _LOOK_AT_ENGINE_EVERY
                        await self.look_again()
                        await self._delete_unused()
                    versions = numbers_in(self._published)
                    if versions and not self.outage and (not self._is_loaded or versions[-1] != self.weights.version):
                        await self._load(versions[-1])
                except UnreachableEngineError as error:
                    self.note_outage(error)
        finally:
            self._lock.release(force=True)

    async def _load(self, version: int) -> None:
        self._take_folder()
        # A new name each time, as an engine's prefix cache takes one name for one set of weights.
        folder = self._serving / f"datastream-{version}-{secrets.token_hex(4)}"
        if not await asyncio.to_thread(_link_folder, numbered(self._published, version), folder):
            return
        try:
            if self._is_sampled:
                await self._follow_temperature(folder)
            if (folder / "adapter_config.json").exists():
                await self._load_adapter(folder, version)
            else:
                await self._load_whole(folder, version)
        except UnreachableEngineError:
            raise
        except EngineError as error:
            raise EngineError(f"version {version} of {self._published} cannot be served. {error}") from None
        self._is_loaded = True
        LOG.info("%s serves version %d as %s", self.engine.url, version, self.weights.adapter or self.engine.base.id)
        await self._unload_all_but({path.name for path in self._in_use})

    def _take_folder(self) -> None:
        self._serving.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except filelock.Timeout:
            raise ConfigError(
                f"another process loads the weights of {self._published} into {self.engine.url}. "
                "A second recorder on that engine needs no --weights."
            ) from None

    async def _follow_temperature(self, folder: Path) -> None:
        path = folder / "sampling.json"
        trained = _read_json(path).get("temperature", self.temperature) if path.exists() else self.temperature
        if trained == self.temperature:
            return
        if self._asked_temperature is not None:
            raise ConfigError(
                f"--temperature is {self.temperature}, but the run trains at {trained}. "
                "Leave it out, and the recorder samples at the run's."
            )
        await self.engine.check_log_probs_follow_temperature()
        self.temperature = trained

    async def _load_adapter(self, folder: Path, version: int) -> None:
        config = _read_json(folder / "adapter_config.json")
        for key in ("trainable_token_indices", "modules_to_save", "use_dora"):
            if config.get(key):
                raise EngineError(
                    f"The adapter has {key}, which engines do not load. Train without it, or without LoRA."
                )
        if not self._is_loaded and await self.engine.base_version() is not None:
            raise EngineError(f"An earlier run has replaced the base model of {self.engine.url}. Restart the engine.")
        await self.engine.load_adapter(folder.name, folder, bool(config.get("target_parameters")))
        self.weights = ServedWeights(folder.name, version)
        self._in_use = [*self._in_use[-1:], folder]  # a call for the version before may be on its way

    async def _load_whole(self, folder: Path, version: int) -> None:
        self._is_loaded = False
        await self.engine.load_weights(folder, version)
        self.weights = ServedWeights(None, version)
        self._in_use = [folder]
        for path in self._unused():
            if not (path / "adapter_config.json").exists():
                await asyncio.to_thread(shutil.rmtree, path)

    async def _unload_all_but(self, names: set[str]) -> None:
        await self.engine.list_models()
        for name in self.engine.synced_adapters.keys() - names:
            await self.engine.unload_adapter(name)

    def _unused(self) -> list[Path]:
        return [path for path in self._serving.glob("datastream-*") if path not in self._in_use]

    async def _delete_unused(self) -> None:
        """vLLM reads an adapter again that it has evicted from memory, and dies if the folder is gone."""
        if not self._is_loaded:
            return
        now, unloaded = time.monotonic(), [path for path in self._unused() if path.name not in self.engine.names]
        self._unused_since = {path: self._unused_since.get(path, now) for path in unloaded}
        old = [path for path, since in self._unused_since.items() if now - since >= _TIME_TO_ARRIVE]
        if old and not await self.engine.is_done_with_unloaded():
            old = [path for path in old if now - self._unused_since[path] > LONGEST_CALL]
        for path in old:
            await asyncio.to_thread(shutil.rmtree, path)


async def sync_engines(folder: Path, urls: Iterable[str], stop: asyncio.Event) -> None:
    """Load each version that appears in `folder` into each engine, until `stop` is set."""
    async with new_session() as session:
        engines = [await connect(session, url) for url in urls]
        await watch_engines([WeightSync(engine, folder, is_sampled=False) for engine in engines], stop)


async def watch_engines(watchers: Iterable[EngineWatcher], stop: asyncio.Event) -> None:
    """Run until `stop` is set. If one fails, that sets it, and the others end what they have begun."""

    async def run(watcher: EngineWatcher) -> None:
        try:
            await watcher.run(stop)
        finally:
            stop.set()

    for result in await asyncio.gather(*map(run, watchers), return_exceptions=True):
        if result is not None:
            raise result


async def is_set_within(event: asyncio.Event, seconds: float) -> bool:
    with suppress(TimeoutError):
        await asyncio.wait_for(event.wait(), seconds)
    return event.is_set()


def _link_folder(source: Path, target: Path) -> bool:
    """Return False if the trainer has deleted the version meanwhile. It renames a folder before it empties it."""
    try:
        shutil.copytree(source, target, copy_function=_link_or_copy)
    except OSError:
        if source.exists():
            raise
    if source.exists():
        return True
    shutil.rmtree(target, ignore_errors=True)
    return False


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # a mounted bucket has no links
        shutil.copyfile(source, target)


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return msgspec.json.decode(path.read_bytes(), type=dict[str, Any])
    except msgspec.DecodeError as error:
        raise FormatError(f"{path} is damaged: {error}.") from None
