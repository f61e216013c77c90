import base64
import io
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from datastream import DatastreamWarning, Sample, Samples
from datastream.errors import SampleError
from datastream.interop.routing import routing_channel
from datastream.interop.sglang import from_sglang
from datastream.interop.vllm import from_vllm
from datastream.sample.channel import SAMPLING_IDS

EXPECTED = Sample([1, 2, 3, 4], 2, rollout_log_probs=[-0.5, -2], group_id="g")
CONTENT = {"content": [{"token": "a", "logprob": -0.5}, {"token": "b", "logprob": -2.0}]}
PLACES = [None, {"2": {"logprob": -9}}, {"7": {"logprob": -0.1}, "3": {"logprob": -3}}, {"4": {"logprob": -4}}]
INPUTS = [[None, 1, None], [-9, 2, None], [-3, 3, None], [-4, 4, None]]


def completion(**changes):
    choice = {"prompt_token_ids": [1, 2], "token_ids": [3, 4], "logprobs": {"token_logprobs": [-0.5, -2.0]}}
    return {"choices": [choice | {"finish_reason": "stop"} | changes]}


def generated(**changes):
    info = {"prompt_tokens": 2, "completion_tokens": 2, "finish_reason": {"type": "stop", "matched": 4}}
    info |= {"output_token_logprobs": [[-0.5, 3, None], [-2.0, 4, None]], "weight_version": "default"}
    return {"text": "ab", "output_ids": [3, 4], "meta_info": info | changes}


@pytest.mark.parametrize("real", [False, True])
def test_a_vllm_output_gives_the_sampled_tokens_log_prob_and_not_the_best(real):
    request = output = log_prob = SimpleNamespace
    if real:
        outputs = pytest.importorskip("vllm.outputs", reason="vllm is not installed")
        from vllm.logprobs import Logprob

        request, output, log_prob = outputs.RequestOutput, outputs.CompletionOutput, Logprob
    candidates = [{3: log_prob(logprob=-0.5)}, {9: log_prob(logprob=-0.2), 4: log_prob(logprob=-2.0)}]
    shared = {"text": "ab", "token_ids": (3, 4), "cumulative_logprob": -2.5}
    both = [
        output(index=0, logprobs=candidates, finish_reason="stop", **shared),
        output(index=1, logprobs=None, finish_reason="length", **shared),
    ]
    response = request(
        request_id="0", prompt="", prompt_token_ids=[1, 2], prompt_logprobs=None, outputs=both, finished=True
    )
    assert from_vllm(response, group_id="g") == [
        EXPECTED,
        replace(EXPECTED, rollout_log_probs=None, status="truncated"),
    ]
    with pytest.raises(SampleError, match="2 completions count as one episode"):
        from_vllm(response, rollout_id="r")


@pytest.mark.parametrize(
    ("convert", "response"),
    [
        (from_vllm, completion()),
        (from_vllm, completion(prompt_token_ids=None, logprobs=CONTENT) | {"prompt_token_ids": [1, 2]}),
        (from_sglang, completion()),
        (from_sglang, completion(token_ids=None, response_token_ids=[3, 4], logprobs=CONTENT)),
        (from_sglang, generated() | {"prompt_token_ids": [1, 2]}),
    ],
)
def test_a_servers_json_gives_the_sample(convert, response):
    assert convert(response, group_id="g") == [EXPECTED]


@pytest.mark.parametrize(
    ("reason", "status"),
    [
        ("tool_calls", "completed"),
        ("length", "truncated"),
        ("abort", "aborted"),
        ("server_interrupted", "aborted"),
        ("error", "failed"),
        ("repetition", "truncated"),
    ],
)
def test_the_finish_reason_is_the_status(reason, status):
    assert from_vllm(completion(finish_reason=reason))[0].status == status


def test_logits_that_were_not_numbers_are_no_ordinary_stop_in_sglang():
    broken = generated(finish_reason={"type": "stop", "matched": "NaN happened"})
    assert from_sglang(broken, [1, 2])[0].status == "failed"
    assert from_sglang(completion(matched_stop="NaN happened"))[0].status == "failed"


@pytest.mark.parametrize(
    ("convert", "response"),
    [
        (from_vllm, completion(prompt_logprobs=PLACES, prompt_token_ids=[1, 2, 3, 4])),
        (from_vllm, SimpleNamespace(prompt_logprobs=[p and {int(k): v for k, v in p.items()} for p in PLACES])),
        (from_sglang, generated(input_token_logprobs=INPUTS)),
        (from_sglang, generated(input_token_logprobs=INPUTS[2:])),
    ],
)
def test_a_teachers_prompt_log_probs_land_on_the_tokens_that_they_describe(convert, response):
    assert convert(response, teacher_of=EXPECTED) == [replace(EXPECTED, teacher_log_probs=[-3, -4])]


ROUTING = routing_channel({"num_hidden_layers": 2, "num_experts_per_tok": 2, "num_experts": 128})
ROUTES = np.arange(116, 128).reshape(3, 2, 2)
RAW_ROUTES = base64.b64encode(ROUTES.astype("<i4").tobytes()).decode()


def as_npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return base64.b64encode(file.getvalue()).decode()


@pytest.mark.parametrize(("experts", "dtype"), [(8, "int8"), (128, "int8"), (129, "int16"), (2**15 + 1, "int32")])
def test_routing_has_the_smallest_signed_dtype_for_the_models_experts(experts, dtype):
    config = SimpleNamespace(num_hidden_layers=3, num_experts_per_tok=2, n_routed_experts=experts)
    channel = routing_channel({"text_config": config})
    assert (channel.dtype.name, channel.shape) == (dtype, (3, 2))


@pytest.mark.parametrize(
    ("convert", "response"),
    [
        (from_vllm, completion(routed_experts=as_npy(ROUTES.astype(np.uint8)))),
        (from_vllm, completion(routed_experts=ROUTES)),
        (from_sglang, generated(routed_experts=RAW_ROUTES) | {"prompt_token_ids": [1, 2]}),
        (from_sglang, completion() | {"sglext": {"routed_experts": RAW_ROUTES}}),
    ],
)
def test_each_input_token_gets_its_experts_and_the_last_token_none(convert, response):
    (sample,) = Samples(convert(response, routing=ROUTING), [ROUTING])
    assert sample.channels["routed_experts"].tolist() == [*ROUTES.tolist(), [[-1, -1], [-1, -1]]]
    with pytest.raises(SampleError, match=r"sample 0: .*pass routing="):
        convert(response)
    with pytest.raises(SampleError, match=r"sample 0: routed_experts has the shape .* need \(3, 4, 2\)"):
        convert(
            response, routing=routing_channel({"num_hidden_layers": 4, "num_experts_per_tok": 2, "num_experts": 128})
        )


@pytest.mark.parametrize(
    ("convert", "masks"),
    [
        (from_vllm, {"sampling_mask": [[9, 3], [4]], "logprobs": {"token_logprobs": [-0.25, 0]}}),
        (from_sglang, {"output_token_sampling_mask": [[9, 3], [4]], "output_token_sampling_logprobs": [-0.25, 0]}),
        (
            from_sglang,
            {"output_token_sampling_mask": [[9, 3], [4]], "output_token_sampling_logprobs": [[-2, -0.25], [0]]},
        ),
    ],
)
def test_masks_come_with_the_log_probs_from_within_them(convert, masks):
    response = completion(**masks) if convert is from_vllm else generated(**masks) | {"prompt_token_ids": [1, 2]}
    (sample,) = Samples(convert(response), [SAMPLING_IDS])
    assert (sample.channels["sampling_ids"].tolist(), sample.rollout_log_probs.tolist()) == ([[9, 3], [4]], [-0.25, 0])


def test_sglang_gives_every_weight_version_that_sampled_a_completion():
    spans = [{"version": "6", "start": 0, "end": 1}, {"version": "7", "start": 1, "end": 2}]
    response = [generated(weight_version="7"), generated(weight_version="7", weight_versions=spans)]
    assert [sample.weight_versions for sample in from_sglang(response, [1, 2])] == [[7], [6, 7]]
    assert from_sglang(generated(weight_version="v1"), [1, 2], weight_versions=[1])[0].weight_versions == [1]


@pytest.mark.parametrize(
    ("convert", "response", "key"),
    [
        (from_vllm, completion(prompt_logprobs=[None, {"2": {"logprob": -1}}]), "prompt_logprobs"),
        (from_sglang, [generated(hidden_states=[[0.0]]) | {"prompt_token_ids": [1, 2]}], "hidden_states"),
    ],
)
def test_what_was_asked_of_the_engine_and_is_not_read_is_named(convert, response, key):
    with pytest.warns(DatastreamWarning, match=f"made without '{key}'"):
        assert convert(response, group_id="g") == [EXPECTED]
    assert from_vllm(completion(**{key: None}), group_id="g") == [EXPECTED]


def test_a_request_that_was_aborted_before_its_first_token_is_a_sample_without_a_response():
    response = generated(output_token_logprobs=[], completion_tokens=0, finish_reason={"type": "abort"})
    assert from_sglang(response, [1, 2]) == [Sample([1, 2], 0, rollout_log_probs=[], status="aborted")]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: from_vllm(completion(token_ids=None)), "return_token_ids"),
        (lambda: from_vllm(completion(prompt_token_ids=None)), "no prompt_token_ids"),
        (lambda: from_vllm(completion(logprobs={"token_logprobs": [-1.0] * 4})), "has 4 values"),
        (lambda: from_vllm(completion(logprobs={"token_logprobs": [-1.0, -9999.0]})), "token 1 is -9999"),
        (lambda: from_vllm(completion(logprobs={"token_logprobs": [-1.0, 17.5]})), "may be logits"),
        (lambda: from_vllm(completion(finish_reason="bored")), "'bored' is not a known one"),
        (lambda: from_vllm(completion(finish_reason=None)), "may not have ended"),
        (lambda: from_vllm(completion(), teacher_of=EXPECTED), "has no prompt_logprobs"),
        (lambda: from_vllm(completion(prompt_logprobs=PLACES[:3]), teacher_of=EXPECTED), "scored 3 tokens"),
        (lambda: from_vllm({"prompt_logprobs": PLACES[::-1]}, teacher_of=EXPECTED), "lacks the log-prob"),
        (lambda: from_sglang(generated(input_token_logprobs=INPUTS[:3]), teacher_of=EXPECTED), "other tokens"),
        (lambda: from_sglang(generated(input_token_logprobs=INPUTS[3:]), teacher_of=EXPECTED), "lacks the log-prob"),
        (lambda: from_vllm(completion(sampling_mask=[[3], [5]])), "sample 0: token 1 .* not in its own sampling mask"),
        (lambda: from_sglang(generated(output_token_sampling_mask=[[3], [4]]), [1, 2]), "within its mask"),
        (lambda: from_sglang(generated(output_token_sampling_mask_flat=[3, 4]), [1, 2]), "return_flat_raw"),
        (lambda: from_sglang(generated(output_token_sampling_mask_flat_b64="AwAAAAQAAAA="), [1, 2]), "return_flat_raw"),
        (lambda: from_vllm(completion(routed_experts=ROUTES + 1), routing=ROUTING), "sample 0: routed_experts.*128"),
        (lambda: from_vllm({"error": {"message": "no such model"}}), "has no choices"),
        (lambda: from_vllm([completion()]), "each request's output by itself"),
        (lambda: from_sglang(generated()), "as prompt_tokens"),
        (lambda: from_sglang(generated(), [0, 1, 2]), "counted 2 prompt_tokens, but there are 3"),
        (lambda: from_sglang(generated(weight_version="v1"), [1, 2]), "weight version is 'v1'"),
    ],
)
def test_a_response_that_cannot_be_aligned_is_refused(call, message):
    with pytest.raises(SampleError, match=message):
        call()
