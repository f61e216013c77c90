"""From SGLang's responses."""

from dataclasses import replace
from typing import Any

from numpy.typing import ArrayLike

from datastream.errors import SampleError
from datastream.interop import completions
from datastream.interop.differences import warn
from datastream.interop.incoming import field, required
from datastream.sample.channel import Channel
from datastream.sample.sample import Sample
from datastream.sample.values import naming_sample

__all__ = ["from_sglang"]


def from_sglang(
    response: Any,
    prompt_tokens: ArrayLike | None = None,
    *,
    routing: Channel | None = None,
    teacher_of: Sample | None = None,
    **records: Any,
) -> list[Sample]:
    """Return a sample for each completion of one prompt.

    Args:
        response: What `/generate` or `Engine.generate` returned, or the server's completion or chat completion.
        prompt_tokens: The request's `input_ids`, unless it asked for `return_prompt_token_ids`.
        routing: The model's `routing_channel`, which is needed if the response has `routed_experts`.
        teacher_of: A sample whose tokens were the `input_ids` of `/generate`. The result is then that sample alone,
            with the log-probs of the input as its `teacher_log_probs`.
        records: Fields for every sample, such as `group_id`, `adapter` or `weight_versions`.
    """
    if teacher_of is not None:
        fix = 'Ask /generate for "return_logprob": true and "logprob_start_len": 0.'
        entries = required(required(response, "meta_info", fix=fix), "input_token_logprobs", fix=fix)
        log_probs, tokens = [entry[0] for entry in entries], [entry[1] for entry in entries]
        return [completions.with_teacher(replace(teacher_of, **records), tokens, log_probs)]
    outputs = response if isinstance(response, list) else [response]
    if field(response, "choices") is not None:
        samples = completions.choice_samples(response, prompt_tokens, routing, records)
    else:
        completions.check_one_rollout(len(outputs), records)
        samples = []
        for number, output in enumerate(outputs):
            with naming_sample(number):
                prompt = field(output, "prompt_token_ids") or prompt_tokens
                samples.append(_generated(output, prompt, routing, records))
    warn(completions.unread_signal(outputs))
    return samples


def _generated(output: Any, prompt: Any, routing: Channel | None, records: dict[str, Any]) -> Sample:
    info = required(output, "meta_info", fix="Pass a whole response that is not an error.")
    if prompt is None:
        raise SampleError("the response has no prompt_token_ids. Pass the request's input_ids as prompt_tokens.")
    entries = field(info, "output_token_logprobs")  # each is [log-prob, id, text]
    if entries is not None:
        log_probs, tokens = [entry[0] for entry in entries], [entry[1] for entry in entries]
    else:
        log_probs, tokens = None, required(output, "output_ids", fix='Ask for "return_logprob": true.')
    for key, ids in (("prompt_tokens", prompt), ("completion_tokens", tokens)):
        if field(info, key) not in (None, len(ids)):
            raise SampleError(
                f"the engine counted {field(info, key)} {key}, but there are {len(ids)} ids. "
                "Pass the very ids that it was given, and a response that was not streamed."
            )
    reason = field(info, "finish_reason")
    finish = completions.finish_reason_of(field(reason, "type"), field(reason, "matched"))
    return completions.completion_sample(prompt, tokens, log_probs, finish, [info], routing, records)
