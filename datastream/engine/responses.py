"""Reading an engine's chat completion: what was sampled, and the answer that the agent gets."""

from array import array
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from datastream.engine.openai_api import ChatCall, Json
from datastream.engine.protocol import RequestError
from datastream.errors import EngineError, SampleError
from datastream.interop.completions import checked_log_probs, finish_reason_of, masks_in, routes_in, versions_in
from datastream.interop.incoming import status_of, version_numbers
from datastream.sample.ragged import Ragged
from datastream.sample.records import UNTRAINED_STATUSES

_TokenIds = list[Annotated[int, msgspec.Meta(ge=0, lt=2**31)]]


class _LogProb(msgspec.Struct, gc=False):
    logprob: float


class _LogProbs(msgspec.Struct):
    content: list[_LogProb] | None = None


class _CalledFunction(msgspec.Struct):
    name: str | None
    arguments: str | None


class _CalledTool(msgspec.Struct):
    id: str | None
    function: _CalledFunction


class _AnswerMessage(msgspec.Struct):
    """The parts that the recorder reads. The agent gets all of it."""

    content: str | None = None
    tool_calls: list[_CalledTool] | None = None


class _Choice(msgspec.Struct):
    """The fields of vLLM, and then those that SGLang has in their place."""

    message: Json
    finish_reason: str | None = None
    logprobs: msgspec.Raw = msgspec.Raw(b"null")
    token_ids: _TokenIds | None = None
    stop_reason: Any = None
    weight_versions: Any = None
    routed_experts: str | None = None
    prompt_token_ids: _TokenIds | None = None
    response_token_ids: _TokenIds | None = None
    matched_stop: Any = None
    meta_info: Any = None


class _Completion(msgspec.Struct):
    choices: Annotated[list[_Choice], msgspec.Meta(min_length=1)]
    id: Any = None
    created: Any = None
    model: Any = None
    usage: Json | None = None
    prompt_token_ids: _TokenIds | None = None
    metadata: Any = None
    sglext: Any = None


class Sampled(NamedTuple):
    """One answer of an engine."""

    prompt: NDArray[np.int32]
    tokens: NDArray[np.int32]
    log_probs: NDArray[np.float32]
    weight_versions: list[int]
    is_cut: bool
    masks: Ragged | None = None
    routes: Any = None
    """The routing as the engine sent it, and then as an array."""


def read_completion(body: bytes, call: ChatCall, url: str) -> tuple[Json, list[Sampled]]:
    """Return the completion without what was asked only for training, and what each of its choices sampled."""
    try:
        completion = msgspec.json.decode(body, type=_Completion)
        sampled = [_sampled(completion, choice) for choice in completion.choices]
    except (SampleError, msgspec.DecodeError) as error:
        raise EngineError(f"the answer of the engine {url} cannot be trained: {error}") from None
    choices = []
    for index, choice in enumerate(completion.choices):
        if call.takes_one_tool_call and choice.message.get("tool_calls"):
            del choice.message["tool_calls"][1:]
        stop = choice.stop_reason or choice.matched_stop
        choices.append(
            {
                "index": index,
                "message": choice.message,
                "finish_reason": choice.finish_reason,
                "stop_reason": stop if isinstance(stop, str) else None,
                "logprobs": choice.logprobs if call.wants_log_probs else None,
            }
        )
    head = {"id": completion.id, "object": "chat.completion", "created": completion.created}
    return head | {"model": call.model or completion.model, "choices": choices, "usage": completion.usage}, sampled


def _sampled(completion: _Completion, choice: _Choice) -> Sampled:
    status = status_of(finish_reason_of(choice.finish_reason, choice.matched_stop))
    if status in UNTRAINED_STATUSES:
        raise RequestError(503, f"the engine gave up on the call, with the reason {choice.finish_reason!r}.")
    msgspec.convert(choice.message, _AnswerMessage)
    prompt = choice.prompt_token_ids or completion.prompt_token_ids
    tokens = choice.token_ids or choice.response_token_ids
    if not prompt or not tokens:
        raise SampleError('it has no token ids. Use a release of the engine that honours "return_token_ids": true.')
    entries = (msgspec.json.decode(choice.logprobs, type=_LogProbs | None) or _LogProbs()).content or []
    if len(entries) != len(tokens):
        raise SampleError(
            f'it has {len(entries)} log-probs for {len(tokens)} tokens. The engine must honour "logprobs": true for '
            "each token, also for reasoning and tool calls."
        )
    holders = [choice.meta_info, choice, completion.metadata]
    if len(completion.choices) == 1:
        holders.append(completion.sglext)
    masks, log_probs = masks_in(holders, tokens, [entry.logprob for entry in entries])
    return Sampled(
        prompt=_ids(prompt),
        tokens=_ids(tokens),
        log_probs=checked_log_probs(np.array(log_probs, np.float32)),
        weight_versions=version_numbers(versions_in(*holders)),
        is_cut=status == "truncated",
        masks=masks,
        routes=routes_in(holders),
    )


def _ids(tokens: list[int]) -> NDArray[np.int32]:
    return np.frombuffer(array("i", tokens), np.int32)  # twice as fast as NumPy's own reading of a list
