"""Scope, origin and the models behind scores survive the wire and the queue."""

import asyncio
import pickle
from dataclasses import replace

import msgspec
import pyarrow as pa
import pytest

from datastream import Sample, Samples, open_dataset, wire, write_dataset
from datastream.errors import ConfigError, SampleError
from datastream.rollout import group_advantages, merge_turns
from datastream.rollout.groups import grouping_of
from datastream.sample.origin import Facts, Origin, Scorer
from tests.wire.helpers import group, open_step, step

FACTS = Facts(Origin("one", "1" * 64, "a" * 64), {"ref_log_probs": (Scorer("model", "abc", 0.6),)})


def made(samples, **changes):
    facts = Facts(msgspec.structs.replace(FACTS.origin, **changes), FACTS.scorers)
    samples = Samples([replace(sample, ref_log_probs=[-1, -2]) for sample in samples])
    return Samples.from_checked([chunk.batch for chunk in samples.chunks()], samples.channels, facts=facts)


@pytest.fixture
def appended(tmp_path_factory):
    """Two writes that both have the group q."""
    folder = tmp_path_factory.mktemp("appended")
    for rewards in ((1, 0), (4, 9)):
        samples = [Sample([1, 2, 3], 2, reward=reward, group_id="q") for reward in rewards]
        dataset = write_dataset(folder, made(samples), mode="append")
    return dataset


def advantages(samples):
    return [sample.advantages[0] for sample in group_advantages(samples)]


def test_a_list_a_generator_and_the_wire_keep_groups_as_they_are(appended):
    cut = [*wire.decode(wire.encode(appended[:3])), *wire.decode(wire.encode([appended[3]], compression="zstd"))]
    for samples in (appended, list(appended), iter(appended), cut):
        assert advantages(samples) == [1, -1, -1, 1]
    assert (cut, [sample.scope for sample in cut]) == (list(appended), [sample.scope for sample in appended])
    assert (Samples(cut).facts, group_advantages(cut).facts) == (FACTS, FACTS)
    assert grouping_of(cut).group.tolist() == [0, 0, 2, 2]
    assert pa.ipc.open_stream(wire.encode(appended)).read_all()["group_id"].to_pylist() == ["q", "q", "q#2", "q#2"]


def test_single_rollouts_that_share_an_id_across_scopes_are_refused_until_they_are_regrouped():
    received = [sample for rollout in group(0) for sample in wire.decode(wire.encode([rollout]))]
    with pytest.raises(SampleError, match=r"samples 0 and 1 both have the group_id 'g0'.*regroup\(\)"):
        group_advantages(received)
    assert advantages(Samples(received).regroup()) == [-1, 1]


def test_turns_from_several_scopes_become_one_rollout():
    turns = [wire.decode(wire.encode([Sample([n, 2], 1)]))[0] for n in range(2)]
    assert grouping_of(merge_turns(turns)).rollout.tolist() == [0, 0]


def test_a_step_and_the_queues_dataset_have_the_facts_and_the_groups_of_the_puts(serve, tmp_path, appended):
    client = serve()
    client.put(list(appended)), client.put(made(group(1))), client.put(group(2))
    client = serve()
    opened = pickle.loads(pickle.dumps(open_step(client, 0, 4, advantages=True)))
    assert [sample.advantages[0] for sample in opened] == [1, -1, -1, 1]
    found = [opened, opened.take([1]), step(client, 0, 4), step(client, 1, 2), open_dataset(tmp_path)]
    assert [samples.facts for samples in found] == [FACTS] * 5
    assert (opened[0].origin, step(client, 2, 2).facts) == (FACTS.origin, Facts())


def test_with_group_size_equal_ids_of_different_scopes_are_one_group(serve, appended):
    client = serve()
    client.put(appended, group_size=4)
    assert open_step(client, 0, 4).sample_index.group.tolist() == [0] * 4


def test_a_put_of_another_tokenizer_or_template_is_refused(serve):
    serve().put(made(group(0)))
    serve()
    puts = [made(group(1)), made(group(2), tokenizer_sha256="2" * 64), made(group(3), template_sha256="b" * 64)]

    async def put_together():
        async with wire.AsyncClient(serve.server.url) as queue:
            return await asyncio.gather(*map(queue.put, puts), return_exceptions=True)

    stored, vocabulary, template = asyncio.run(put_together())
    assert (stored, type(vocabulary), type(template)) == (None, ConfigError, ConfigError)
    assert ("vocabulary differs" in str(vocabulary), "--mixed-templates" in str(template)) == (True, True)
    client = serve(mixed_templates=True)
    client.put(puts[2])
    assert len(step(client, 0, 6)) == 6
