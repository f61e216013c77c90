"""How many samples a second each source of each queue has received and served, over the last minute."""

import time
from collections import defaultdict, deque
from typing import Literal

Flow = Literal["received", "served"]

_WINDOW = 60


class Rates:
    """It is used within transactions, so by one thread at a time."""

    def __init__(self) -> None:
        self._started = time.monotonic()
        # A count for each whole second in which something happened.
        self._counts: defaultdict[tuple[str | None, str, Flow], deque[list[int]]] = defaultdict(
            lambda: deque(maxlen=_WINDOW + 1)
        )

    def add(self, tenant: str | None, source: str, flow: Flow, samples: int) -> None:
        counts, second = self._counts[tenant, source, flow], int(time.monotonic() - self._started)
        if not counts or counts[-1][0] != second:
            counts.append([second, 0])
        counts[-1][1] += samples

    def per_second(self, tenant: str | None, source: str, flow: Flow) -> float:
        now = time.monotonic() - self._started
        since = max(int(now) - _WINDOW, 0)
        total = sum(count for second, count in self._counts.get((tenant, source, flow), ()) if second >= since)
        return max(total, 0) / max(now - since, 1)

    def forget(self, tenant: str | None) -> None:
        for key in [key for key in self._counts if key[0] == tenant]:
            del self._counts[key]
