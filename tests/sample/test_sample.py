import dataclasses
import re

import numpy as np
import pytest
import torch

from datastream import AdapterRef, Channel, DatastreamError, Sample
from datastream.sample.channel import BUILT_IN, RESERVED_NAMES
from datastream.sample.schema import RECORD_FIELDS


@pytest.mark.parametrize("kind", [list, tuple, np.array, torch.tensor])
def test_lists_arrays_and_tensors_come_out_as_arrays_of_the_declared_dtype(kind):
    sample = Sample(kind([1, 7, 9]), 2, loss_mask=kind([True, False]), advantages=kind([0.5, 2.0]))
    assert (sample.tokens.dtype, sample.tokens.tolist()) == (np.int32, [1, 7, 9])
    assert (sample.loss_mask.dtype, sample.loss_mask.tolist()) == (np.int32, [1, 0])
    assert (sample.advantages.dtype, sample.advantages.tolist()) == (np.float32, [0.5, 2.0])
    assert sample.loss_weights is None


def test_a_bfloat16_tensor_in_a_graph_goes_in():
    log_probs = torch.tensor([-0.5], dtype=torch.bfloat16, requires_grad=True) * 1
    sample = Sample([1, 2], torch.tensor(1), old_log_probs=log_probs, reward=torch.tensor(0.25))
    assert (sample.old_log_probs.tolist(), sample.response_length, sample.reward) == ([-0.5], 1, 0.25)


def test_a_sample_does_not_change_when_the_caller_reuses_its_buffers():
    tokens, metadata = np.array([1, 2], np.int32), {"tries": [1]}
    sample = Sample(tokens, 1, metadata=metadata)
    tokens[:] = 0
    metadata["tries"].append(2)
    assert sample == Sample([1, 2], 1, metadata={"tries": [1]})


def test_replace_makes_a_checked_copy():
    sample = Sample([1, 2], 1, advantages=[1.0], channels={"entropy": [0.5]})
    assert dataclasses.replace(sample, reward=2) == Sample(
        [1, 2], 1, advantages=[1], reward=2.0, channels={"entropy": [0.5]}
    )
    assert dataclasses.replace(sample, advantages=None) != sample
    assert dataclasses.replace(sample, advantages=[2.0]) != sample
    assert dataclasses.replace(sample, status="failed") != sample
    with pytest.raises(DatastreamError, match="advantages has 1 values"):
        dataclasses.replace(sample, response_length=2)


def test_the_table_of_channels_and_the_record_columns_are_the_fields_of_a_sample():
    fields = {field.name for field in dataclasses.fields(Sample) if field.compare}
    records = {field.name for field in RECORD_FIELDS}
    assert fields == {"tokens", "response_length", "channels", "images", *BUILT_IN, *records} - {"reward_parts"}
    assert records <= RESERVED_NAMES


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"loss_mask": [1, 0.5]}, "loss_mask[1] is 0.5, but a mask holds only 0 or 1"),
        ({"loss_mask": [2, 1]}, "loss_mask[0] is 2"),
        ({"loss_mask": [1, -1]}, "loss_mask[1] is -1"),
        ({"loss_mask": [1, 2**32 + 1]}, "loss_mask[1] is 4294967297"),
        ({"loss_weights": [1, 1, 1]}, "loss_weights has 3 values, but response_length is 2"),
        ({"loss_weights": [[1], [1]]}, "loss_weights has shape (2, 1)"),
        ({"loss_weights": 0.5}, "loss_weights is 0.5, but it must be a list"),
        ({"loss_weights": [1, None]}, "loss_weights holds None"),
        ({"advantages": [0, float("nan")]}, "advantages[1] is nan"),
        ({"ref_log_probs": [-1e300, 0]}, "ref_log_probs[0] is -1e+300, but it must be a finite float32"),
        ({"tokens": [1, 2, 2**31]}, "tokens[2] is 2147483648"),
        ({"tokens": [1, 2, 2**70]}, "tokens holds 1180591620717411303424"),
        ({"tokens": [1, -100, 3]}, "tokens[1] is -100"),
        ({"tokens": [1, 2.5, 3]}, "tokens[1] is 2.5"),
        ({"tokens": [1, "2", 3]}, "tokens holds '2'"),
        ({"tokens": [[1], [2, 3]]}, "tokens is not an array of numbers"),
        ({"tokens": [], "response_length": 0}, "tokens is empty"),
        ({"response_length": 4}, "response_length is 4"),
        ({"response_length": 1.5}, "response_length is 1.5"),
        ({"reward": float("inf")}, "reward is inf"),
        ({"reward": {"format": "good"}}, "reward['format'] is 'good'"),
        ({"group_id": 17}, "group_id is 17, but it must be a string"),
        ({"rollout_id": "\ud800"}, "half of a surrogate pair"),
        ({"status": "done"}, "status is 'done'"),
        ({"weight_versions": 3}, "weight_versions is 3"),
        ({"weight_versions": [1.5]}, "weight_versions[0] is 1.5"),
        ({"adapter": "math"}, "adapter is 'math'"),
        ({"metadata": {"score": [float("nan")]}}, "metadata['score'][0] is nan"),
        ({"metadata": {1: "a"}}, "a key of metadata is 1"),
        ({"metadata": {"seen": {1}}}, "metadata['seen'] is {1}, which is not JSON"),
        ({"channels": {"advantages": [1, 1]}}, "Pass it as Sample(advantages=...)"),
    ],
)
def test_a_bad_field_is_refused_by_name_and_value(fields, message):
    with pytest.raises(DatastreamError, match=re.escape(message)) as caught:
        Sample(**{"tokens": [1, 2, 3], "response_length": 2, **fields})
    assert isinstance(caught.value, ValueError)


def test_an_adapter_checks_its_fields():
    with pytest.raises(DatastreamError, match=r"adapter\.slot is -1"):
        AdapterRef("math", slot=-1)


@pytest.mark.parametrize("dtype", ["float32", np.float32, np.dtype("float32"), torch.float32])
def test_a_channel_takes_any_spelling_of_a_dtype(dtype):
    assert Channel("entropy", dtype, shape=[2]) == Channel("entropy", "float32", shape=(2,))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": "labels"}, "cannot be named 'labels'"),
        ({"name": "two words"}, "cannot be named 'two words'"),
        ({"dtype": "complex64"}, "dtype is 'complex64'"),
        ({"shape": (2, 0)}, "shape is (2, 0)"),
        ({"shape": 3}, "shape is 3"),
        ({"fill": 0.5}, "fill is 0.5"),
        ({"default": 300}, "default is 300"),
        ({"dtype": "float32", "fill": float("nan")}, "fill is nan"),
        ({"span": "prompt"}, "span is 'prompt'"),
        ({"describes": "label"}, "describes is 'label'"),
    ],
)
def test_a_bad_declaration_is_refused(arguments, message):
    with pytest.raises(DatastreamError, match=re.escape(message)):
        Channel(**{"name": "expert", "dtype": "uint8", **arguments})
