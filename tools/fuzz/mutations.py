"""Random changes to bytes and to JSON."""

import copy

_EXTREMES = [
    n.to_bytes(size, "little", signed=True) for size in (4, 8) for n in (0, -1, 2 ** (8 * size - 1) - 1, 2**29)
]
_NUMBERS = [0, -1, 1, 2, 7, 0.5, -0.0, 1e39, 1e308, 2**20, 2**29, 2**31 - 1, 2**31, 2**53, 2**63 - 1, 2**63, 10**400]
_TEXTS = ["", " ", "x", "../x", "/x", "tokens", "loss_mask", "\0", "\ud800", "\ufdd0", "{0}", "<|end|>", "é" * 5000]
_OTHERS = [None, True, False, [], {}, [[]], [None], [2**30, 2**30], [1] * 70, {"x": {}}]


def mutate_bytes(data, rng):
    """Flip bits, write extreme numbers in, or remove or repeat a run of bytes."""
    mutated = bytearray(data)
    while mutated == data:
        for _ in range(rng.choice([1, 1, 1, 2, 5])):
            if not mutated:
                break
            at, kind = rng.randrange(len(mutated)), rng.random()
            if kind < 0.5:
                mutated[at] ^= 1 << rng.randrange(8)
            elif kind < 0.9:
                extreme = rng.choice(_EXTREMES)
                mutated[at & ~3 : (at & ~3) + len(extreme)] = extreme
            else:
                mutated[at : at + 8] = mutated[at : at + 8] * rng.choice([0, 2])
    return bytes(mutated)


def mutate_used_bytes(content, rng):
    """Change a file of which most is empty, as a database's is."""
    start = rng.choice([start for start in range(0, len(content), 64) if any(content[start : start + 64])])
    return content[:start] + mutate_bytes(content[start : start + 64], rng) + content[start + 64 :]


def mutate_json(value, rng):
    """Replace, remove or repeat some parts. A part often keeps its type, so as to get past the first checks."""
    root = [copy.deepcopy(value)]
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        places = list(_places(root))
        (holder, key), kind = rng.choice(places), rng.random()
        alike = [other[name] for other, name in places if type(other[name]) is type(holder[key])]
        if kind < 0.1 and holder is not root:
            del holder[key]
        elif kind < 0.2 and isinstance(holder, list):
            holder.insert(key, copy.deepcopy(holder[key]))
        elif kind < 0.4:
            holder[key] = copy.deepcopy(rng.choice(alike))
        else:
            choices = {int: _NUMBERS, float: _NUMBERS, str: _TEXTS}.get(type(holder[key])) if kind < 0.8 else None
            holder[key] = copy.deepcopy(rng.choice(choices or _NUMBERS + _TEXTS + _OTHERS * 2))
    return root[0]


def _places(holder):
    for key in holder if isinstance(holder, dict) else range(len(holder)):
        yield holder, key
        if isinstance(holder[key], dict | list):
            yield from _places(holder[key])
