"""One routing for a group's prompt, so that a tree computes that prompt once."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from datastream.rollout.groups import grouping_of
from datastream.sample.channel import ROUTED_EXPERTS
from datastream.sample.chunk import Chunk
from datastream.sample.prefixes import common_prefixes
from datastream.sample.sample import Sample
from datastream.sample.samples import Samples, with_column
from datastream.sample.scopes import own_chunks


def share_prompt_routing(samples: Iterable[Sample]) -> Samples:
    """Return the samples with one routing for each prompt. That covers each token that several of a group have.

    An engine can route one prompt a little differently in each request, and samples with different routing share no
    prefix. The routing of a response is never changed. It takes a copy of the channel.
    """
    samples = Samples(samples)
    channel = next((channel for channel in samples.channels if channel.name == ROUTED_EXPERTS), None)
    if channel is None or channel.span != "tokens" or ROUTED_EXPERTS not in samples.schema.names:
        return samples
    chunks = list(own_chunks(samples))
    columns = {chunk: chunk.columns[ROUTED_EXPERTS] for chunk in chunks}
    copies = {chunk: column._replace(values=column.values.copy()) for chunk, column in columns.items()}
    groups: defaultdict[int, list[tuple[Chunk, int]]] = defaultdict(list)
    places = ((chunk, row) for chunk in chunks for row in range(len(chunk)))
    for (chunk, row), group in zip(places, grouping_of(samples).group.tolist(), strict=True):
        if copies[chunk].is_set[row]:
            groups[group].append((chunk, row))
    other_channels = [other for other in samples.channels if other != channel]
    for rows in groups.values():
        routings = [copies[chunk].values[slice(*copies[chunk].offsets[row : row + 2])] for chunk, row in rows]
        order, common = common_prefixes(rows, list(map(len, routings)), other_channels)
        # In this order, each sample has as much in common with the one before it as with any earlier one.
        for before, own, shared in zip(order.tolist(), order[1:].tolist(), common[1:].tolist(), strict=False):
            chunk, row = rows[own]
            prompt = len(routings[own]) - int(chunk.response_lengths[row])
            stop = min(shared, prompt, len(routings[before]) - 1)  # a sample's last token was never an input
            routings[own][:stop] = routings[before][:stop]
    batches = [with_column(chunk.batch, samples.channels, channel, copies[chunk]) for chunk in chunks]
    indices = np.arange(len(samples))
    scopes, records = samples.scopes(indices), samples.record_refs(indices)
    return Samples.from_checked(batches, samples.channels, scopes, samples.facts, samples.scope_names, records)
