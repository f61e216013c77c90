"""What a saved model needs in order to chat as it was trained: the data's template, and the tokens that end a turn."""

import copy
import warnings
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

from datastream.convert.chat.tokenizer import load_tokenizer
from datastream.convert.converter import Converter, default_template, origin_of
from datastream.errors import ConfigError, ConvertError, DatastreamWarning, NotFoundError
from datastream.sample.origin import Origin
from datastream.sample.samples import SampleSequence
from datastream.train.saving.changes import SWITCH

_QUESTION = {"role": "user", "content": "Why?"}
_CALL = {"id": "call00001", "type": "function", "function": {"name": "look_up", "arguments": {"city": "Oslo"}}}
_ANSWERS = ({"role": "assistant", "content": "So."}, {"role": "assistant", "content": "", "tool_calls": [_CALL]})
_ENDS: WeakKeyDictionary[Any, tuple[Any, list[int]]] = WeakKeyDictionary()  # weights may be published at every step


def with_template_of(data: SampleSequence | None, tokenizer: Any, allow_changes: bool = False) -> Any:
    """Return the tokenizer, or a copy of it that renders a chat as the data's conversion did."""
    origin = None if data is None else data.origin
    if tokenizer is None or origin is None or not origin.has_template:
        return tokenizer
    variables = origin.template_variables
    is_own = origin_of(tokenizer, default_template(tokenizer)).template_sha256 == origin.template_sha256
    if not origin.template and not is_own:
        origin = _looked_up(origin)
        if not origin.template:
            problem = (
                f"the data was converted with another chat template than that of {tokenizer.name_or_path}, and does "
                "not record it, so the saved model would not chat as it was trained."
            )
            _object(problem, "Convert the data again", allow_changes)
            return tokenizer
    marks = {"bos_token": origin.bos_token, "eos_token": origin.eos_token}  # a template may print them
    marks = {name: text for name, text in marks.items() if text and text != getattr(tokenizer, name)}
    if marks or variables or not is_own:
        tokenizer = copy.deepcopy(tokenizer)
        if not is_own:
            tokenizer.chat_template = origin.template
        for name, text in marks.items():
            setattr(tokenizer, name, text)
        _set_defaults(tokenizer, variables)
    if not is_own and _last_tokens(tokenizer) and not stop_tokens(tokenizer):
        problem = (
            "the data's chat template ends an answer with plain text and not with a special token, so the trained "
            "model would not stop by itself."
        )
        _object(problem, "Convert the data with a template that ends each answer with {{ eos_token }}", allow_changes)
    return tokenizer


def _set_defaults(tokenizer: Any, variables: dict[str, Any]) -> None:
    """Write variables such as `enable_thinking` into the template, which is the one thing that every engine reads."""
    lines = ""
    for name, value in variables.items():
        line = f"{{%- set {name} = {value!r} %}}"
        if name not in tokenizer.special_tokens_map:  # those are always passed
            line = f"{{%- if {name} is not defined %}}{line}{{%- endif %}}"
        if name.isidentifier():  # no template can read another
            lines += f"{line}\n"  # a line break after a tag is not printed
    template = tokenizer.chat_template
    if isinstance(template, dict):
        tokenizer.chat_template = {use: lines + text for use, text in template.items()}
    else:
        tokenizer.chat_template = lines + template


def _looked_up(origin: Origin) -> Origin:
    """A dataset of release 0.1 has only the template's hash. The tokenizer that it names may still have the text."""
    with suppress(NotFoundError):
        tokenizer = load_tokenizer(origin.tokenizer)
        found = origin_of(tokenizer, default_template(tokenizer))
        if found.template_sha256 == origin.template_sha256:
            return found
    return origin


def stop_tokens(tokenizer: Any) -> list[int]:
    """Return the control tokens with which a converted answer, or a converted call of a tool, ends."""
    special = {number for number, token in tokenizer.added_tokens_decoder.items() if token.content.strip()}
    return [token for token in _last_tokens(tokenizer) if token in special]


def _last_tokens(tokenizer: Any) -> list[int]:
    settings = (copy.copy(tokenizer.chat_template), tokenizer.eos_token)
    if tokenizer not in _ENDS or _ENDS[tokenizer][0] != settings:
        ends = []
        with suppress(ConfigError):  # it has no template, or none that conversion could have used
            converter = Converter(tokenizer)
            for answer in _ANSWERS:
                with suppress(ConvertError):
                    (sample,) = converter.samples({"messages": [_QUESTION, answer]})
                    assert sample.loss_mask is not None
                    ends.append(int(sample.tokens[-sample.response_length :][sample.loss_mask == 1][-1]))
        _ENDS[tokenizer] = settings, list(dict.fromkeys(ends))
    return _ENDS[tokenizer][1]


def _object(problem: str, fix: str, allow_changes: bool) -> None:
    if not allow_changes:
        raise ConfigError(f"{problem} {fix}, or {SWITCH}.")
    warnings.warn(problem, DatastreamWarning, stacklevel=3)
