"""From vLLM's responses."""

from typing import Any

from datastream.errors import SampleError
from datastream.interop import completions
from datastream.interop.differences import warn
from datastream.interop.incoming import field, required
from datastream.sample.sample import Sample
from datastream.sample.values import naming_sample

__all__ = ["from_vllm"]


def from_vllm(response: Any, **records: Any) -> list[Sample]:
    """Return a sample for each completion of one request.

    Start vLLM with `--logprobs-mode processed_logprobs`. Its default log-probs are from before the temperature, and
    a response does not say which kind it holds.

    Args:
        response: A `RequestOutput`, or the server's completion or chat completion, as an object or as parsed JSON.
        records: Fields for every sample, such as `group_id`, `adapter` or `weight_versions`.
    """
    if isinstance(response, list):
        raise SampleError("the response is a list. Convert each request's output by itself, with its own group_id.")
    outputs = field(response, "outputs")
    if outputs is None:
        samples = completions.choice_samples(response, None, records)
    else:
        samples = _generated(response, outputs, records)
    warn(completions.unread_signal([response]))
    return samples


def _generated(response: Any, outputs: Any, records: dict[str, Any]) -> list[Sample]:
    prompt = required(response, "prompt_token_ids", fix="A prompt of embeddings cannot be a sample.")
    completions.check_one_rollout(len(outputs), records)
    samples = []
    for number, output in enumerate(outputs):
        with naming_sample(number):
            tokens, finish = required(output, "token_ids", fix="Pass a RequestOutput."), field(output, "finish_reason")
            log_probs = _sampled_log_probs(tokens, field(output, "logprobs"))
            versions = completions.versions_in(output)
            samples.append(completions.completion_sample(prompt, tokens, log_probs, finish, versions, records))
    return samples


def _sampled_log_probs(tokens: Any, candidates: Any) -> list[float] | None:
    """Each position has the top candidates beside the token that was sampled, in no order to rely on."""
    if candidates is None:
        return None
    try:
        return [field(options[token], "logprob") for token, options in zip(tokens, candidates, strict=True)]
    except (LookupError, ValueError):
        raise SampleError("logprobs does not have each sampled token. Use SamplingParams(logprobs=0).") from None
