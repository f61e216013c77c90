"""From vLLM's responses."""

from dataclasses import replace
from typing import Any

from datastream.errors import SampleError
from datastream.interop import completions
from datastream.interop.differences import warn
from datastream.interop.incoming import field, required
from datastream.sample.channel import Channel
from datastream.sample.sample import Sample
from datastream.sample.values import naming_sample

__all__ = ["from_vllm"]


def from_vllm(
    response: Any, *, routing: Channel | None = None, teacher_of: Sample | None = None, **records: Any
) -> list[Sample]:
    """Return a sample for each completion of one request.

    Start vLLM with `--logprobs-mode processed_logprobs`. Its default log-probs are from before the temperature, and
    a response does not say which kind it holds.

    Args:
        response: A `RequestOutput`, or the server's completion or chat completion, as an object or as parsed JSON.
        routing: The model's `routing_channel`, which is needed if the response has `routed_experts`.
        teacher_of: A sample whose tokens were the request's prompt. The result is then that sample alone, with the
            response's `prompt_logprobs` as its `teacher_log_probs`.
        records: Fields for every sample, such as `group_id`, `adapter` or `weight_versions`.
    """
    if isinstance(response, list):
        raise SampleError("the response is a list. Convert each request's output by itself, with its own group_id.")
    if teacher_of is not None:
        return [_scored(response, replace(teacher_of, **records))]
    outputs = field(response, "outputs")
    if outputs is None:
        samples = completions.choice_samples(response, None, routing, records)
    else:
        samples = _generated(response, outputs, routing, records)
    warn(completions.unread_signal([response]))
    return samples


def _scored(response: Any, sample: Sample) -> Sample:
    # A completion has them in its choice, and the other kinds of response at the top.
    holder = response if field(response, "prompt_logprobs") else (field(response, "choices") or [response])[0]
    places = required(holder, "prompt_logprobs", fix='Ask for "prompt_logprobs": 0.')
    if len(places) != len(sample.tokens):
        raise SampleError(f"the teacher scored {len(places)} tokens, but the sample has {len(sample.tokens)}.")
    log_probs = []
    for token, place in zip(sample.tokens.tolist(), places, strict=True):
        by_id = {int(key): entry for key, entry in (place or {}).items()}  # JSON turns the ids into text
        log_probs.append(field(by_id.get(token), "logprob"))
    return completions.with_teacher(sample, field(holder, "prompt_token_ids") or sample.tokens, log_probs)


def _generated(response: Any, outputs: Any, routing: Channel | None, records: dict[str, Any]) -> list[Sample]:
    prompt = required(response, "prompt_token_ids", fix="A prompt of embeddings cannot be a sample.")
    completions.check_one_rollout(len(outputs), records)
    samples = []
    for number, output in enumerate(outputs):
        with naming_sample(number):
            tokens, finish = required(output, "token_ids", fix="Pass a RequestOutput."), field(output, "finish_reason")
            log_probs = _sampled_log_probs(tokens, field(output, "logprobs"))
            samples.append(completions.completion_sample(prompt, tokens, log_probs, finish, [output], routing, records))
    return samples


def _sampled_log_probs(tokens: Any, candidates: Any) -> list[float] | None:
    """Each position has the top candidates beside the token that was sampled, in no order to rely on."""
    if candidates is None:
        return None
    try:
        return [field(options[token], "logprob") for token, options in zip(tokens, candidates, strict=True)]
    except (LookupError, ValueError):
        raise SampleError("logprobs does not have each sampled token. Use SamplingParams(logprobs=0).") from None
