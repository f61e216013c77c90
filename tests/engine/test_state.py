"""A state folder of each version still opens, so that an upgrade loses no open episode. A damaged one does not."""

import asyncio
import shutil

import numpy as np
import pytest

from datastream import Sample, wire
from datastream.engine import Recorder
from datastream.engine.protocol import Opening, Outcome
from datastream.engine.state import RecorderState
from datastream.engine.transcript import Transcript
from datastream.errors import FormatError
from datastream.interop.routing import routing_channel
from tests.conftest import ROOT
from tests.engine.helpers import ask


def test_a_state_of_version_1_has_its_open_and_its_undelivered_episode(tmp_path):
    async def read(folder):
        state = RecorderState(folder, "grpc://127.0.0.1:8815")
        (saved,), (ending,) = await state.saved_episodes(), await state.undelivered()
        stored = await state.answer_again(saved.id, 2, saved.calls[2]), await state.images(saved.id)
        samples = wire.decode(await state.samples(ending.id))
        await state.close()
        return saved, stored, ending, samples

    folder = shutil.copytree(ROOT / "schemas" / "golden" / "recorder-v1", tmp_path / "state")
    saved, stored, ending, samples = asyncio.run(read(folder))
    assert (saved.secret, saved.opening) == ("secret", Opening(saved.id, "q", 2, "math", metadata={"task": 7}))
    assert stored == (b'{"id":"2"}', {5: b"image"})
    assert (ending.outcome, samples) == (Outcome(1), [Sample([1, 8], 1, reward=1, group_id="q", rollout_id=ending.id)])

    transcript = Transcript()
    for call in saved.calls:
        transcript.restore(call)
    routing = routing_channel({"num_hidden_layers": 1, "num_experts_per_tok": 1, "num_experts": 10})
    joined, fork = transcript.samples({}, trains_forced=False, routing=routing)
    assert (joined.tokens.tolist(), fork.tokens.tolist()) == ([1, 2, 3, 4, 5, 6], [1, 2, 9, 7])
    assert (joined.loss_mask.tolist(), joined.weight_versions) == ([1, 0, 1, 1], [0, 1])
    assert (joined.rollout_log_probs * -8).tolist() == [3, 0, 5, 6]
    assert joined.channels["sampling_ids"].tolist() == [[0, 3], [], [0, 5], [0, 6]]
    assert fork.channels["routed_experts"].ravel().tolist() == [1, 2, 9, -1]


def test_one_changed_bit_in_a_stored_log_prob_is_refused(servers, spy, queue, tmp_path):
    first = servers.recorder(spy.url, queue=queue.url, state=tmp_path / "state")
    ask(Recorder(first.url).episode().__enter__(), "Hi")
    first.stop()
    entries = spy.chats[0][1]["choices"][0]["logprobs"]["content"]
    path = tmp_path / "state" / "episodes.sqlite"
    content = bytearray(path.read_bytes())
    content[content.index(np.float32([entry["logprob"] for entry in entries]).tobytes())] ^= 1
    path.write_bytes(content)
    with pytest.raises(FormatError, match=r"episodes\.sqlite is damaged"):
        servers.recorder(spy.url, queue=queue.url, state=tmp_path / "state")
