"""What inference engines have in common: one completion as a sample, and OpenAI-style responses with token ids."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from datastream.errors import SampleError
from datastream.interop.differences import holds_something, unread
from datastream.interop.incoming import field, required, status_of, version_numbers
from datastream.interop.routing import read_routing
from datastream.sample.channel import ROUTED_EXPERTS, SAMPLING_IDS, Channel
from datastream.sample.ragged import Ragged
from datastream.sample.sample import Sample
from datastream.sample.values import as_numbers, naming_sample

_NO_LOG_PROB = -9999.0
_ROUNDING = 1e-3
# What an engine says of each token only on request.
_UNREAD = """prompt_routed_experts hidden_states prompt_logprobs
    output_top_logprobs input_top_logprobs output_token_ids_logprobs input_token_ids_logprobs"""
_ASK_FOR_IDS = 'Ask for "return_token_ids": true. Tokenizing the text again may not give the tokens that were sampled.'


def completion_sample(
    prompt: Any,
    tokens: Any,
    log_probs: Any,
    finish_reason: Any,
    holders: Sequence[Any],
    routing: Channel | None,
    records: dict[str, Any],
) -> Sample:
    """Return one completion as a sample. What `records` says overrides what the engine said.

    Args:
        holders: The parts of the response that may have its weight versions, its routing and its masks.
    """
    if "status" not in records:
        records = records | {"status": status_of(finish_reason)}
    if "weight_versions" not in records:
        records = records | {"weight_versions": version_numbers(versions_in(*holders))}
    ids = np.concatenate([as_numbers("prompt_token_ids", prompt), as_numbers("token_ids", list(tokens))])
    masks, log_probs = masks_in(holders, tokens, log_probs)
    routes = routes_in(holders)
    channels = {
        SAMPLING_IDS.name: masks,
        ROUTED_EXPERTS: None if routes is None else read_routing(routes, len(ids), routing),
    }
    records = records | {"channels": channels | dict(records.get("channels") or {})}
    if log_probs is not None:
        log_probs = checked_log_probs(log_probs)
    return Sample(ids, len(tokens), rollout_log_probs=log_probs, **records)


def _first_in(holders: Sequence[Any], *names: str) -> Any:
    found = (field(holder, *names) for holder in holders)
    return next((value for value in found if value is not None), None)


def routes_in(holders: Sequence[Any]) -> Any:
    return _first_in(holders, ROUTED_EXPERTS)


def masks_in(holders: Sequence[Any], tokens: Any, log_probs: Any) -> tuple[Ragged | None, Any]:
    """Return the ids that each token was drawn from, if the engine tells, and the log-probs that go with them."""
    if _first_in(holders, "output_token_sampling_mask_flat", "output_token_sampling_mask_flat_b64") is not None:
        raise SampleError("the response has its sampling masks end to end. Leave out return_flat_raw_sampling_mask.")
    found = _first_in(holders, "sampling_mask", "output_token_sampling_mask")
    if found is None:
        return None, log_probs
    masks = field(found, "token_ids") or found
    if len(masks) != len(tokens):
        raise SampleError(f"the response has {len(masks)} sampling masks for {len(tokens)} tokens.")
    for place, (token, mask) in enumerate(zip(tokens, masks, strict=True)):
        if token not in (mask or ()):
            raise SampleError(f"token {place} of the response is {token}, which is not in its own sampling mask.")
    if _first_in(holders, "output_token_sampling_mask") is not None:
        # SGLang's ordinary log-probs are from before top-p. These are one for each token, or for each id of its mask.
        within = _first_in(holders, "output_token_sampling_logprobs")
        if within is None or len(within) != len(tokens):
            raise SampleError("the response has sampling masks, but not each token's log-prob within its mask.")
        log_probs = [
            own[mask.index(token)] if isinstance(own, list) else own
            for token, mask, own in zip(tokens, masks, within, strict=True)
        ]
    return Ragged.of(masks).astype(SAMPLING_IDS.dtype), log_probs


def checked_log_probs(values: Any) -> NDArray[Any]:
    log_probs = as_numbers("logprobs", values)
    if _NO_LOG_PROB in log_probs:
        place = np.argmax(log_probs == _NO_LOG_PROB)
        raise SampleError(f"the log-prob of token {place} is {_NO_LOG_PROB}, which an engine sends if it has none.")
    if (log_probs > _ROUNDING).any():
        raise SampleError(
            f"the log-prob of token {log_probs.argmax()} is {log_probs.max()}, which is above 0, so these may be "
            "logits. Start vLLM with --logprobs-mode processed_logprobs."
        )
    return log_probs


def unread_signal(responses: Iterable[Any]) -> Iterator[str]:
    """Name what the responses say of each token, beside its id and its log-prob."""
    holders = [part for r in responses for part in (r, *(field(r, "choices", "outputs") or ()))]
    holders += [field(holder, name) for holder in holders for name in ("meta_info", "sglext")]
    left = (key for holder in holders for key in _UNREAD.split() if holds_something(field(holder, key)))
    return unread(left, "Pass teacher_of= to read a prompt's log-probs, or do not ask the engine for these.")


def check_one_rollout(count: int, records: dict[str, Any]) -> None:
    if count > 1 and records.get("rollout_id") is not None:
        raise SampleError(f"one rollout_id would make {count} completions count as one episode. Leave it out.")


def choice_samples(response: Any, prompt: Any, routing: Channel | None, records: dict[str, Any]) -> list[Sample]:
    """Return a sample for each choice of a completion or a chat completion."""
    choices = required(response, "choices", fix="Pass a whole response that is not an error.")
    check_one_rollout(len(choices), records)
    samples = []
    for number, choice in enumerate(choices):
        with naming_sample(number):
            tokens = required(choice, "token_ids", "response_token_ids", fix=_ASK_FOR_IDS)
            own_prompt = field(choice, "prompt_token_ids") or field(response, "prompt_token_ids") or prompt
            if own_prompt is None:
                raise SampleError(f"the response has no prompt_token_ids. {_ASK_FOR_IDS}")
            log_probs = field(field(choice, "logprobs"), "token_logprobs")
            content = field(field(choice, "logprobs"), "content")
            if content is not None:
                log_probs = [field(entry, "logprob") for entry in content]
            holders = [field(choice, "meta_info"), choice, field(response, "metadata")]
            if len(choices) == 1:
                holders.append(field(response, "sglext"))
            finish = finish_reason_of(field(choice, "finish_reason"), field(choice, "matched_stop"))
            samples.append(completion_sample(own_prompt, tokens, log_probs, finish, holders, routing, records))
    return samples


def finish_reason_of(reason: Any, matched_stop: Any) -> Any:
    """SGLang reports logits that are not numbers as if it had found a stop string."""
    return "error" if matched_stop == "NaN happened" else reason


def with_teacher(sample: Sample, prompt: Any, log_probs: list[Any]) -> Sample:
    """Return the sample with a teacher's `log_probs`, which belong to the last tokens of the teacher's `prompt`."""
    if not np.array_equal(prompt, sample.tokens[len(sample.tokens) - len(prompt) :]):
        raise SampleError("the teacher scored other tokens than the sample's. Send it sample.tokens as its prompt.")
    if sample.images:
        raise SampleError("the sample has images, which a teacher that is sent token ids does not see.")
    needed = min(sample.response_length, len(sample.tokens) - 1)  # nothing predicts the first token
    scores = log_probs[len(log_probs) - needed :]
    if len(log_probs) < needed or None in scores or _NO_LOG_PROB in scores:
        raise SampleError("the teacher's response lacks the log-prob of a token of the sample's response.")
    unscored = [0.0] * (sample.response_length - needed)
    return replace(sample, teacher_log_probs=checked_log_probs([*unscored, *scores]))


def versions_in(*holders: Any) -> Iterable[Any]:
    """Return every version that sampled a completion or, from an older engine, the last."""
    for holder in holders:
        spans, label = field(holder, "weight_versions"), field(holder, "weight_version")
        if spans or label is not None:
            is_list = spans and isinstance(spans, Iterable) and not isinstance(spans, str)
            return spans if is_list else [spans or label]
    return []
