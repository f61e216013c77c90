"""What made some samples: their tokenizer and template, and the models behind their stored scores.

These facts travel with the rows, so data that does not belong together is never joined or trained in silence.
"""

import hashlib
from collections.abc import Iterable
from typing import Annotated, Any

import msgspec

from datastream.errors import ConfigError

Sha256 = Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{64}$", max_length=64)]

NO_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"
"""What `--chat-template none` stands for."""
_NO_TEMPLATE_SHA256 = hashlib.sha256(NO_TEMPLATE.encode()).hexdigest()


class Origin(msgspec.Struct, frozen=True):
    """The tokenizer and the chat template that made a dataset's tokens."""

    tokenizer: str
    """Its name on the Hub, or the absolute path of its folder."""
    tokenizer_sha256: Sha256
    template_sha256: Sha256 | None = None
    template_date: str | None = None
    # What a trained model is saved with. Older datasets lack these.
    template: str | msgspec.UnsetType = msgspec.UNSET
    bos_token: str | msgspec.UnsetType = msgspec.UNSET
    eos_token: str | msgspec.UnsetType = msgspec.UNSET
    template_variables: dict[str, Any] = {}

    @property
    def has_template(self) -> bool:
        return self.template_sha256 not in (None, _NO_TEMPLATE_SHA256)

    def __hash__(self) -> int:
        return hash((self.tokenizer_sha256, self.template_sha256))


class Scorer(msgspec.Struct, frozen=True):
    """The model whose log-probs a channel holds, and the temperature at which they were computed."""

    model: str
    model_sha256: str
    temperature: float


Scorers = dict[str, tuple[Scorer, ...]]
"""By the name of the channel. Data that was joined can have several."""


class Facts(msgspec.Struct, frozen=True, omit_defaults=True):
    """All that is known of what made some samples."""

    origin: Origin | None = None
    scorers: Scorers = {}

    def without_scorers(self, channels: Iterable[str]) -> "Facts":
        """Return the facts that still hold once these channels have other values."""
        changed = set(channels)
        return Facts(self.origin, {name: scorers for name, scorers in self.scorers.items() if name not in changed})

    def __hash__(self) -> int:
        return hash(self.origin)


NO_FACTS = Facts()


def common_facts(parts: Iterable[tuple[str, Facts]], mixed_templates: bool = False) -> Facts:
    """Return the facts of some named parts once they are joined, or refuse parts that do not belong together."""
    parts = list(parts)
    scorers: Scorers = {}
    for _, facts in parts:
        for channel, own in facts.scorers.items():
            scorers[channel] = tuple(dict.fromkeys((*scorers.get(channel, ()), *own)))
    return Facts(common_origin(((name, facts.origin) for name, facts in parts), mixed_templates), scorers)


def common_origin(parts: Iterable[tuple[str, Origin | None]], mixed_templates: bool = False) -> Origin | None:
    """Return the origin of some named parts once they are joined. It has the first chat template among them."""
    known = [(name, origin) for name, origin in parts if origin]
    if not known:
        return None
    first_name, first = known[0]
    for name, origin in known:
        if origin.tokenizer_sha256 != first.tokenizer_sha256:
            raise ConfigError(
                f"{name} holds tokens of {origin.tokenizer}, but {first_name} holds tokens of {first.tokenizer}, whose "
                "vocabulary differs. Convert them with one tokenizer."
            )
    chats = [(name, origin) for name, origin in known if origin.has_template]
    return _common_template(chats, mixed_templates) if chats else first


def _common_template(chats: list[tuple[str, Origin]], mixed_templates: bool) -> Origin:
    first_name, first = chats[0]
    alike = []
    for name, origin in chats:
        if _renders_alike(origin, first):
            alike.append(origin)
        elif not mixed_templates:
            raise ConfigError(
                f"{name} was converted with another chat template than {first_name}, so a model would learn two "
                "formats. Convert them with one template, or pass --mixed-templates (mixed_templates=True in Python)."
            )
    # Data with and without reasoning may be joined, and then neither setting describes the result.
    variables = {
        name: value
        for name, value in first.template_variables.items()
        if all(origin.template_variables.get(name) == value for origin in alike)
    }
    fullest = next((origin for origin in alike if origin.template), first)
    return msgspec.structs.replace(fullest, template_variables=variables)


def _renders_alike(one: Origin, other: Origin) -> bool:
    for name in ("bos_token", "eos_token"):
        tokens = {getattr(one, name), getattr(other, name)} - {msgspec.UNSET}
        if len(tokens) > 1 and name in (one.template or ""):
            return False
    return one.template_sha256 == other.template_sha256
