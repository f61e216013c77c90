from itertools import accumulate, pairwise

from datastream import Sample


def numbered(count, first=0, length=2):
    return [Sample([number] * length, 1) for number in range(first, first + count)]


def order(stream):
    return [batch.indices.tolist() for batch in stream]


def assert_same(actual, expected):
    for mine, other in zip(actual, expected, strict=True):
        assert (mine.step, mine.totals, mine.keys()) == (other.step, other.totals, other.keys())
        assert all(mine[key].dtype == other[key].dtype and mine[key].equal(other[key]) for key in mine)
        assert mine.sample_index.equal(other.sample_index)
        assert mine.token_weights("rollout_mean").equal(other.token_weights("rollout_mean"))


def documents(count, first=0):
    """Return documents of 1 to 23 tokens, which count up from `first` over all of them."""
    ends = list(accumulate((1 + number * 7 % 23 for number in range(count)), initial=first))
    return [Sample(range(start, stop), stop - start) for start, stop in pairwise(ends)]
