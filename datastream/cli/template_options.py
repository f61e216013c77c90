"""The options that `convert` shares with `check-template` and `export`."""

import datetime
import json
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from datastream.errors import ConfigError

ChatTemplate = Annotated[
    str | None,
    Option(
        metavar="FILE",
        help="A Jinja chat template to use in place of the tokenizer's, or 'none' to join the texts as they are.",
    ),
]
Variables = Annotated[
    list[str] | None,
    Option(
        "--template-variable",
        metavar="NAME=VALUE",
        help="A variable for the chat template, as in enable_thinking=true.",
    ),
]
Date = Annotated[
    datetime.datetime | None,
    Option(
        formats=["%Y-%m-%d"],
        metavar="YYYY-MM-DD",
        help="The date for a chat template that prints today's.  [default: 2026-01-01]",
    ),
]
MayLose = Annotated[
    list[str] | None,
    Option(metavar="NAME", help="A channel, or rewards, that may be lost on the way. The error names them."),
]


def names(given: list[str] | None) -> list[str]:
    """Return the names of an option that can be repeated, and takes several with commas between them."""
    return [name.strip() for some in given or () for name in some.split(",")]


def pairs(flag: str, given: list[str] | None) -> dict[str, str]:
    found: dict[str, str] = {}
    for pair in given or ():
        name, sign, value = pair.partition("=")
        if not sign:
            raise ConfigError(f"{flag} is {pair!r}, but it must be two things with = between them.")
        if found.setdefault(name.strip(), value) != value:
            raise ConfigError(f"{flag} gives {name.strip()} both {found[name.strip()]!r} and {value!r}. Keep one.")
    return found


def read_options(template: str | None, variables: list[str] | None, date: datetime.datetime | None) -> dict[str, Any]:
    if template not in (None, "none"):
        try:
            template = Path(str(template)).read_text(encoding="utf-8-sig")
        except UnicodeDecodeError:
            raise ConfigError(f"{template} is not UTF-8. Save it as UTF-8.") from None
    values = {name: _value(text) for name, text in pairs("--template-variable", variables).items()}
    return {"chat_template": template, "template_variables": values} | ({"date": date.date()} if date else {})


def _value(text: str) -> Any:
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except ValueError:
        return text
