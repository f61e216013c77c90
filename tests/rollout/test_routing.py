import numpy as np

from datastream import Channel, DataStream, Sample, Samples, open_dataset, wire
from datastream.rollout import share_prompt_routing
from datastream.wire.history import trained_step

ROUTING = Channel("routed_experts", "int8", (2, 1), fill=-1, span="tokens", describes="input")


def routed(tokens, response, expert, group_id="q"):
    """Every input token goes to one expert."""
    routing = np.full((len(tokens), 2, 1), expert)
    routing[-1] = -1
    return Sample(tokens, response, group_id=group_id, channels={ROUTING.name: None if expert < 0 else routing})


def experts(samples):
    return [sample.channels[ROUTING.name][:, 0, 0].tolist() if sample.channels else None for sample in samples]


def computed_tokens(samples):
    (batch,) = DataStream(samples, batch_size=len(samples), layout="tree")
    return len(batch.plan.nodes.sources)


def test_a_groups_prompt_gets_one_routing_and_nothing_else_changes():
    samples = [
        routed([1, 2, 3, 5, 6], 2, 0),
        routed([1, 2, 3, 5, 7], 2, 1),
        routed([1, 2, 9, 5, 6], 2, 2),
        routed([1, 2, 3, 5, 6, 8, 8], 1, 3),  # a later turn of the first
        routed([1, 2, 3, 5, 6], 2, 4, "other"),
        routed([1, 2, 3, 4, 4], 2, -1),
    ]
    given = Samples([routed([7, 7], 1, 7), *samples], [ROUTING])[1:]
    assert experts(share_prompt_routing(given)) == [
        [0, 0, 0, 0, -1],
        [0, 0, 0, 1, -1],
        [0, 0, 2, 2, -1],
        [0, 0, 0, 0, 3, 3, -1],
        [4, 4, 4, 4, -1],
        None,
    ]
    assert given == samples
    assert share_prompt_routing([Sample([1, 2], 1)]) == [Sample([1, 2], 1)]


def test_a_queue_shares_the_routing_of_a_group_that_it_has_assembled(tmp_path):
    group = Samples([routed([*range(20), 30 + n, 40], 2, n) for n in range(4)], [ROUTING])
    with wire.Server(tmp_path) as server, wire.Client(server.url) as client:
        for row in range(4):
            client.put(group[row : row + 1], group_size=4)
        step = client.open_step(0, batch_size=4, policy_version=0, share_routing=True)
        assert (step[:], computed_tokens(group) - computed_tokens(step)) == (share_prompt_routing(group), 3 * 20)
    assert trained_step(open_dataset(tmp_path), 0)[1] == share_prompt_routing(group)
