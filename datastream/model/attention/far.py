"""Trying a sample far into a row. Llama 4, for one, scales its queries by their place there, from 8,192 tokens on."""

import dataclasses
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from torch import Tensor, nn

from datastream.model.attention.transformers_hook import PASS_KEYWORD, RowPass, attention_modules
from datastream.model.probe import agree

_FAR_TOKENS = 1 << 14


class _SeenEnoughError(Exception):
    pass


@contextmanager
def trying_far(body: nn.Module, tolerance: float) -> Iterator[list[bool]]:
    """While a packed row runs, yield whether each kind of attention module treats it the same far into a row.

    The whole model would take too long on such a row. So only the modules run, as far as their queries, keys and
    values, on their own inputs repeated.
    """
    verdicts: list[bool] = []

    def try_far(module: nn.Module, arguments: Any, options: dict[str, Any]) -> None:
        current = options[PASS_KEYWORD]
        tokens = len(current.row.columns)

        def compare(query: Tensor, key: Tensor, value: Tensor, *unused: Any) -> None:
            for part in (query, key, value):
                verdicts.append(agree(part[:, :, -tokens:], part[:, :, :tokens], tolerance))
            raise _SeenEnoughError

        far_options = {name: _repeated(value, tokens) for name, value in options.items()}
        far_options[PASS_KEYWORD] = RowPass(dataclasses.replace(current.row, observer=compare), current.config)
        with suppress(_SeenEnoughError):
            module.forward(*_repeated(arguments, tokens), **far_options)

    with ExitStack() as hooks:
        for module in {_kind(module): module for module in attention_modules(body)}.values():
            hooks.enter_context(module.register_forward_pre_hook(try_far, with_kwargs=True))
        yield verdicts


def _kind(module: nn.Module) -> str:
    """Modules of one class whose settings are equal compute in the same way."""
    settings = {name: value for name, value in vars(module).items() if isinstance(value, int | float | str)}
    settings.pop("layer_idx", None)
    return f"{type(module)} {settings}"


def _repeated(value: Any, tokens: int) -> Any:
    """Repeat whatever has an entry for each token, until the last copy starts beyond `_FAR_TOKENS`."""
    if type(value) is tuple:
        return tuple(_repeated(part, tokens) for part in value)
    if not isinstance(value, Tensor) or tokens not in value.shape:
        return value
    counts = [1] * value.ndim
    counts[value.shape.index(tokens)] = _FAR_TOKENS // tokens + 2
    return value.repeat(counts)
