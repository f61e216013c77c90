import asyncio
import random
import threading
from dataclasses import replace

import pytest

from datastream import Channel, Sample, Samples, wire
from datastream.errors import ConfigError, QueueError, QueueTimeoutError, SampleError
from datastream.wire.connection import Connection
from tests.images import SETTINGS, about, drawn
from tests.wire.helpers import group, numbers, step


def with_client(serve, work, **options):
    async def main():
        async with wire.AsyncClient(serve.server.url, **options) as queue:
            return await work(queue)

    return asyncio.run(main())


@pytest.fixture
def requests(monkeypatch):
    sent, call = [], Connection.call
    monkeypatch.setattr(Connection, "call", lambda *arguments: sent.append(arguments[1]) or call(*arguments))
    return sent


def test_puts_and_scores_that_wait_together_are_sent_together(serve, requests):
    client, samples = serve(), [sample for number in range(50) for sample in group(number, 4)]
    random.Random(0).shuffle(samples)

    async def episode(queue, name, sample):
        await queue.put([replace(sample, rollout_id=name, status="pending", reward=None)], group_size=4, key=name)
        assert await queue.score(name, sample.reward)

    async def work(queue):
        await asyncio.gather(*(episode(queue, str(n), sample) for n, sample in enumerate(samples)))
        return await queue.step(0, batch_size=200, policy_version=0)

    served = with_client(serve, work)
    assert len(requests) < 20
    for start in range(0, 200, 4):
        own = sorted((replace(s, rollout_id=None) for s in served[start : start + 4]), key=lambda s: s.reward)
        assert own == group(own[0].tokens[0], 4)
    client.put([replace(samples[7], rollout_id="7", status="pending", reward=None)], group_size=4, key="7")
    assert client.counters()["puts"] == 200


def test_each_put_of_a_request_keeps_its_own_ids_channels_images_and_error(serve):
    client, entropy = serve(), Channel("entropy", "float32")
    with_channel = Samples([Sample([2, 2], 1, channels={"entropy": [0.5]})], [entropy])
    with_images = [Samples([about(drawn(n))], image_processor=SETTINGS) for n in range(2)]
    good = [group(0, group_id="q"), group(1, group_id="q"), with_channel, *with_images]
    bad = [list(with_channel), group(3, status="pending")]

    async def put(queue, puts):
        calls = (queue.put(samples, key=str(n)) for n, samples in enumerate(puts))
        return await asyncio.gather(*calls, return_exceptions=True)

    assert with_client(serve, lambda queue: put(queue, good)) == [None] * 5
    results = with_client(serve, lambda queue: put(queue, [*good, *bad, group(4)]))
    assert list(map(type, results)) == [type(None)] * 5 + [SampleError, ConfigError, type(None)]
    served = step(client, 0, 9)
    assert [sample.group_id for sample in served[:4]] == ["q", "q", "q#2", "q#2"]
    assert served[4:] == [*with_channel, *with_images[0], *with_images[1], *group(4)]


def test_a_put_without_room_holds_up_no_other_and_goes_in_once_there_is_room(serve):
    serve(max_waiting=2).put(group(0), source="fast")

    async def work(queue):
        blocked = asyncio.create_task(queue.put(group(1), source="fast"))
        await queue.put(group(2), source="slow")
        with pytest.raises(QueueTimeoutError, match="is full") as failure:
            await queue.put(group(9), source="fast", key="k", timeout=0.05)
        assert (failure.value.key, blocked.done()) == ("k", False)
        return [numbers(await queue.step(i, batch_size=2, policy_version=0, timeout=30)) for i in range(3)]

    assert with_client(serve, work) == [[0], [2], [1]]


@pytest.mark.parametrize("was_sent", [True, False])
def test_a_cancelled_put_has_the_key_that_settles_it(serve, monkeypatch, was_sent):
    client, sent, answer, call = serve(), threading.Event(), threading.Event(), Connection.call

    def slow_to_answer(*arguments):
        reply = call(*arguments)
        sent.set()
        answer.wait(30)
        return reply

    async def work(queue):
        task = asyncio.create_task(queue.put(group(0)))
        await (asyncio.to_thread(sent.wait, 30) if was_sent else asyncio.sleep(0))
        task.cancel()
        with pytest.raises(asyncio.CancelledError) as cancelled:
            await task
        answer.set()
        assert (await queue.counters())["puts"] == was_sent
        await queue.put(group(0), key=cancelled.value.key)

    monkeypatch.setattr(Connection, "call", slow_to_answer)
    with_client(serve, work)
    assert client.counters()["puts"] == 1


def test_every_task_hears_that_the_run_has_ended_or_that_the_server_is_gone(serve):
    serve()

    async def errors(queue):
        puts = (queue.put(group(n), key=str(n)) for n in range(5))
        return [(type(error), error.key) for error in await asyncio.gather(*puts, return_exceptions=True)]

    async def work(queue):
        await queue.put(group(9))
        await queue.finish()
        assert await errors(queue) == [(wire.RunEndedError, str(n)) for n in range(5)]
        serve.stop()
        assert await errors(queue) == [(QueueError, str(n)) for n in range(5)]

    with_client(serve, work, reconnect=0)


def test_it_has_every_call_of_the_plain_client_and_closes_while_a_step_is_awaited(serve):
    serve()
    assert {name for name in vars(wire.Client) if name[0] != "_"} - set(vars(wire.AsyncClient)) == {"stop_reconnecting"}

    async def work(queue):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(queue.open_step(0, batch_size=2, policy_version=0), 0.05)

    with_client(serve, work)
