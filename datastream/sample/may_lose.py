"""Refusing a hand-off that would lose training signal, unless the caller names what may be lost."""

from collections.abc import Iterable

from datastream.errors import ConfigError


def check_may_lose(problem: str, lost: Iterable[str], may_lose: str | Iterable[str]) -> None:
    """Raise unless `may_lose` names all that is `lost`.

    Args:
        problem: The start of the error, to which the names are added, as in "verl would ignore".
        lost: The names of channels, or "rewards" or "shares".
        may_lose: The caller's argument of that name.
    """
    allowed = {may_lose} if isinstance(may_lose, str) else set(may_lose)
    lost = list(lost)
    if not allowed.issuperset(lost):
        names = " and ".join(name for name in lost if name not in allowed)
        raise ConfigError(
            f"{problem} {names}. To go on without, pass may_lose={lost}, or --may-lose {','.join(lost)} to a command."
        )
