"""The HTTP interfaces of vLLM and SGLang: sampling, scoring, and loading weights."""

import os
import re
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import aiohttp
import msgspec

from datastream.errors import ConfigError, EngineError
from datastream.interop.sglang import from_sglang
from datastream.interop.vllm import from_vllm
from datastream.sample.sample import Sample

KEY_VARIABLE = "DATASTREAM_ENGINE_KEY"
LONGEST_CALL = 3600
"""In seconds."""
SYNCED_ADAPTER = re.compile(r"datastream-(\d+)-[0-9a-f]{8}")
"""The name under which `sync` loads a version."""
PROBE_TEXT = "Hello, world! 1234567890 def naïve(x): 你好"
"""Its ids tell tokenizers apart."""

_LONGEST_LOOK = 60
# Each is sent, since an engine takes what a request leaves out from the model's generation_config.json.
_NO_FILTERS = {
    "top_p": 1,
    "top_k": -1,
    "min_p": 0,
    "repetition_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
}
_GREETING: dict[str, Any] = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
_REQUEST_GAUGE = re.compile(rb"^vllm:num_requests_(?:running|waiting)(?:\{.*\})? (\S+)", re.MULTILINE)


class UnreachableEngineError(EngineError):
    pass


class EngineRefusalError(EngineError):
    """An engine's own error, as it sent it."""

    def __init__(self, url: str, status: int, body: bytes, content_type: str) -> None:
        super().__init__(f"{url} answered with the status {status}: {body.decode(errors='replace'):.600}")
        self.status, self.body, self.content_type = status, body, content_type

    @property
    def is_for_pause(self) -> bool:
        """While its weights are replaced, a recent vLLM turns new calls away. An older one holds them."""
        return self.status == 503 and b"paused" in self.body


class ServedWeights(NamedTuple):
    """What an engine samples with."""

    adapter: str | None = None
    version: int | None = None


class _ModelCard(msgspec.Struct):
    id: str
    owned_by: str | None = None
    root: str | None = None
    parent: str | None = None


class _ModelList(msgspec.Struct):
    data: list[_ModelCard]


def new_session() -> aiohttp.ClientSession:
    """Return a session for engines. Their own queues decide how many calls run at once."""
    key = os.environ.get(KEY_VARIABLE)
    return aiohttp.ClientSession(
        # Both servers close a connection after 5 idle seconds, and a request must not race with that.
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
        headers={"Authorization": f"Bearer {key}"} if key else None,
    )


async def connect(session: aiohttp.ClientSession, url: str) -> "Engine":
    """Return the engine at `url`. One that does not say that it is SGLang is taken for vLLM."""
    if not url.startswith(("http://", "https://")):
        raise ConfigError(f"the engine's address is {url!r:.80}, but it must be a URL such as http://127.0.0.1:8000.")
    url = url.rstrip("/").removesuffix("/v1")
    engine: Engine = VllmEngine(session, url)
    await engine.list_models()
    if engine.base.owned_by == "sglang":
        engine = SglangEngine(session, url)
        await engine.list_models()
    return engine


class Engine(ABC):
    base: _ModelCard
    names: list[str]
    """Of all its models and adapters, when it was last asked."""

    OTHER_LOG_PROBS: ClassVar[str]
    """How to get log-probs from after the temperature."""
    _VERSION_ROUTE: ClassVar[str]

    def __init__(self, session: aiohttp.ClientSession, url: str) -> None:
        self.url, self._session = url, session
        self._missing_routes: set[str] = set()

    async def _send(self, route: str, body: Any = None) -> bytes:
        """Send a GET if there is no body."""
        if body is None:
            method, content, seconds = "GET", None, _LONGEST_LOOK
        else:
            method, content, seconds = "POST", msgspec.json.encode(body), LONGEST_CALL
        try:
            async with self._session.request(
                method,
                self.url + route,
                data=content,
                headers={"Content-Type": "application/json"},
                timeout=aiohttp.ClientTimeout(seconds, sock_connect=10),
                allow_redirects=False,
            ) as response:
                answer = await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise UnreachableEngineError(
                f"the engine {self.url} gave no answer: {str(error) or 'it took too long'}."
            ) from None
        if response.status != 200:
            raise EngineRefusalError(self.url + route, response.status, answer, response.content_type)
        return answer

    async def _ask(self, route: str, body: Any = None, kind: Any = dict[str, Any]) -> Any:
        answer = await self._send(route, body)
        try:
            return msgspec.json.decode(answer, type=kind)
        except msgspec.DecodeError as error:
            raise EngineError(f"{self.url}{route} did not answer as vLLM and SGLang do: {error}.") from None

    async def _ask_if_possible(self, route: str, body: Any = None) -> dict[str, Any]:
        """Return an empty answer for a route that the engine does not offer."""
        if route in self._missing_routes:
            return {}
        try:
            return dict(await self._ask(route, body))
        except EngineRefusalError as refusal:
            if refusal.status not in (404, 405, 501):
                raise
            self._missing_routes.add(route)
            return {}

    async def list_models(self) -> None:
        cards = (await self._ask("/v1/models", kind=_ModelList)).data
        if not cards:
            raise EngineError(f"the engine {self.url} serves no model.")
        self.base = next((card for card in cards if not card.parent), cards[0])
        self.names = [card.id for card in cards]

    @property
    def synced_adapters(self) -> dict[str, int]:
        """The version of each adapter that `sync` has loaded, in the order of loading."""
        return {match[0]: int(match[1]) for match in map(SYNCED_ADAPTER.fullmatch, self.names) if match}

    @property
    def tells_version(self) -> bool:
        return self._VERSION_ROUTE not in self._missing_routes

    async def base_version(self) -> int | None:
        """Return the version of the whole weights, if they were replaced and the engine tells."""
        label = str((await self._ask_if_possible(self._VERSION_ROUTE)).get("weight_version"))
        return int(label) if label.isdecimal() else None

    async def served_weights(self) -> ServedWeights:
        """Ask which weights `sync` has loaded last."""
        await self.list_models()
        if self.synced_adapters:
            return ServedWeights(*list(self.synced_adapters.items())[-1])
        return ServedWeights(None, await self.base_version())

    async def chat(self, request: dict[str, Any], model: str | None, temperature: float, **filters: Any) -> bytes:
        """Sample from `model` at `temperature`, with no filter but `filters`, and return ids and log-probs too."""
        settings = {"temperature": temperature, "logprobs": True, "return_token_ids": True, "stream": False}
        if filters:
            settings |= filters | {"return_sampling_mask": True}
        own = await self._chat_settings(model or self.base.id)
        return await self._send("/v1/chat/completions", request | _NO_FILTERS | settings | own)

    async def returns_masks(self, filters: dict[str, Any]) -> bool:
        """Tell whether a call with such filters says which ids each token was drawn from."""
        return False

    async def check_log_probs_follow_temperature(self) -> None:
        """Half the temperature doubles the distance between two log-probs, unless they are from before it."""
        request = _GREETING | {"top_logprobs": 5}
        distances = []
        for temperature in (1.0, 0.5):
            response = await self.chat(request, None, temperature)
            try:
                first = msgspec.json.decode(response)["choices"][0]["logprobs"]["content"][0]
                # One of the five may be the token that was sampled, however unlikely it was.
                top = sorted(entry["logprob"] for entry in first["top_logprobs"])[-4:]
                distances.append(max(top) - min(top))
            except (LookupError, TypeError, ValueError):
                raise EngineError(
                    f"{self.url} returns no top_logprobs, so its temperature cannot be checked."
                ) from None
        if distances[1] < 1.5 * distances[0]:
            raise EngineError(f"the log-probs of {self.url} are from before the temperature. {self.OTHER_LOG_PROBS}")

    async def text_of(self, tokens: list[int]) -> str | None:
        """Return None if the engine does not turn ids into text."""
        answer = await self._ask_if_possible("/detokenize", {"tokens": tokens, "skip_special_tokens": False})
        text: str | None = answer.get("prompt", answer.get("text"))
        return text

    async def tokenizer_name(self) -> str:
        """Return the folder or the name on the Hub that it was started with."""
        return self.base.root or self.base.id

    async def probe_ids(self) -> list[int] | None:
        """Return the ids of `PROBE_TEXT`, if the engine tokenizes."""
        return (await self._ask_if_possible("/tokenize", {"prompt": PROBE_TEXT, "add_special_tokens": False})).get(
            "tokens"
        )

    async def has_vocabulary_of(self, other: "Engine") -> bool:
        """An engine that does not tokenize is trusted."""
        ours, theirs = await self.probe_ids(), await other.probe_ids()
        return ours is None or theirs is None or ours == theirs

    async def count_tokens(self, request: dict[str, Any]) -> Any:
        return (await self._ask("/tokenize", request)).get("count")

    @abstractmethod
    async def _chat_settings(self, model: str) -> dict[str, Any]: ...

    @abstractmethod
    async def scored(self, sample: Sample) -> Sample:
        """Return the sample with this engine's log-probs as its `teacher_log_probs`."""

    @abstractmethod
    async def load_adapter(self, name: str, folder: Path, is_on_experts: bool) -> None: ...

    @abstractmethod
    async def unload_adapter(self, name: str) -> None: ...

    @abstractmethod
    async def load_weights(self, folder: Path, version: int) -> None:
        """Let the running calls end, replace all weights, and empty the prefix cache."""

    @abstractmethod
    async def is_done_with_unloaded(self) -> bool:
        """Tell whether it is certain that no call on an adapter that was unloaded is still running."""


class VllmEngine(Engine):
    OTHER_LOG_PROBS = "Start vLLM with --logprobs-mode processed_logprobs."
    _VERSION_ROUTE = "/weight_info"

    async def _chat_settings(self, model: str) -> dict[str, Any]:
        return {"model": model, "return_weight_versions": True, "watermarking": False}

    async def scored(self, sample: Sample) -> Sample:
        request = {"model": self.base.id, "prompt": sample.tokens.tolist(), "max_tokens": 1, "prompt_logprobs": 0}
        return from_vllm(await self._ask("/v1/completions", request), teacher_of=sample)[0]

    async def load_adapter(self, name: str, folder: Path, is_on_experts: bool) -> None:
        request = {"lora_name": name, "lora_path": str(folder), "is_3d_lora_weight": is_on_experts}
        try:
            await self._send("/v1/load_lora_adapter", request)
        except EngineRefusalError as refusal:
            raise EngineError(
                f"{refusal}\nvLLM needs VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, --enable-lora, a --max-lora-rank of at "
                "least the adapter's, and the weights' folder at the same path as here."
            ) from None

    async def unload_adapter(self, name: str) -> None:
        await self._send("/v1/unload_lora_adapter", {"lora_name": name})

    async def load_weights(self, folder: Path, version: int) -> None:
        try:
            await self._send("/pause?mode=wait&clear_cache=true", {})
        except EngineRefusalError as refusal:
            raise EngineError(f"{refusal}\nTo replace all its weights, vLLM needs VLLM_SERVER_DEV_MODE=1.") from None
        try:
            await self._send("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}})
        except EngineRefusalError as refusal:
            raise EngineError(
                f"{refusal}\nIt stays paused until a load succeeds, as it may hold half of one."
            ) from None
        await self._ask_if_possible("/update_weight_version", {"new_version": str(version)})
        await self._send("/resume", {})

    async def is_done_with_unloaded(self) -> bool:
        # Unloading only takes the name away. A call that has begun may still read the adapter's folder again.
        try:
            counts = _REQUEST_GAUGE.findall(await self._send("/metrics"))
        except EngineRefusalError:
            return False
        return bool(counts) and not any(map(float, counts))


class SglangEngine(Engine):
    OTHER_LOG_PROBS = "Start SGLang without SGLANG_RETURN_ORIGINAL_LOGPROB."
    _VERSION_ROUTE = "/model_info"

    def __init__(self, session: aiohttp.ClientSession, url: str) -> None:
        super().__init__(session, url)
        self._flags: dict[str, Any] | None = None
        self._masks_by_filters: dict[frozenset[str], bool] = {}

    async def _chat_settings(self, model: str) -> dict[str, Any]:
        if self._flags is None:
            self._flags = await self._ask_if_possible("/server_info")
        settings: dict[str, Any] = {
            "model": self.base.id,
            "return_meta_info": True,
            "return_routed_experts": bool(self._flags.get("enable_return_routed_experts")),
        }
        if model != self.base.id:
            settings["lora_path"] = model
        if self._flags.get("enable_watermark"):
            settings["watermark"] = {"enabled": False}  # or its key would choose the tokens
        return settings

    async def tokenizer_name(self) -> str:
        # Its list of models has only the served name, which may be any alias.
        return (await self._ask_if_possible("/model_info")).get("tokenizer_path") or self.base.id

    async def returns_masks(self, filters: dict[str, Any]) -> bool:
        # Releases differ in whether they return masks at all, and in whether they need a top-k for it.
        kind = frozenset(filters)
        if kind not in self._masks_by_filters:
            usual = {name: value for name, value in {"top_p": 0.5, "top_k": 2}.items() if name in kind}
            try:
                answer = await self.chat(_GREETING, None, 1.0, **usual)
            except EngineRefusalError as refusal:
                if refusal.status >= 500:
                    raise
                answer = b""
            self._masks_by_filters[kind] = re.search(rb'"output_token_sampling_mask": ?\[', answer) is not None
        return self._masks_by_filters[kind]

    async def scored(self, sample: Sample) -> Sample:
        request = {
            "input_ids": sample.tokens.tolist(),
            "sampling_params": {"max_new_tokens": 0},
            "return_logprob": True,
            "logprob_start_len": 0,
        }
        return from_sglang(await self._ask("/generate", request), teacher_of=sample)[0]

    async def load_adapter(self, name: str, folder: Path, is_on_experts: bool) -> None:
        await self._send("/load_lora_adapter", {"lora_name": name, "lora_path": str(folder)})

    async def unload_adapter(self, name: str) -> None:
        await self._send("/unload_lora_adapter", {"lora_name": name})

    async def load_weights(self, folder: Path, version: int) -> None:
        await self._send("/update_weights_from_disk", {"model_path": str(folder), "weight_version": str(version)})

    async def is_done_with_unloaded(self) -> bool:
        return True  # its unloading waits for the adapter's calls
