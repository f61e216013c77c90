"""The options that decide what a record becomes."""

import datetime
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, get_args, get_type_hints

from datastream.convert.read.shapes import COLUMNS
from datastream.errors import ConfigError, check_choice, check_count


@dataclass(frozen=True, kw_only=True)
class ConversionOptions:
    """How records become samples. Each option is the flag of `datastream convert` that has its name.

    Args:
        chat_template: The Jinja source of a template to use instead of the tokenizer's. `"none"` joins the texts.
        template_variables: More variables for the template, such as `{"enable_thinking": True}`.
        date: The day that a template prints as today's.
        max_length: The most tokens in a sample. Plain text is split at it.
        overlong: What happens to a record with a longer sample.
        turns: Which of the assistant's messages are trained.
        preference: Whether rejected answers are left out, or kept with a reward of 0.
        on_dropped: What happens to a record of which the template leaves something out.
        allow_special: Lets the text of a control token, inside a message, become that token.
        columns: Where the records keep a field, as in `{"prompt": "query", "completion": "reply.text"}`.
        metadata: The columns to keep in each sample's metadata. `"*"` stands for all that are not otherwise used.
        image_folder: Where the paths of images start, if not at the folder of the record's file.
        allow_outside_images: Lets the path of an image lead out of that folder.
        max_image_size: Makes the model's processor scale each image to fit a square with a side of this many pixels.
        records: Whether the dataset keeps each record's text, file and line.
    """

    chat_template: str | None = None
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    date: datetime.date = datetime.date(2026, 1, 1)
    max_length: int | None = None
    overlong: Literal["error", "truncate", "drop"] = "error"
    turns: Literal["all", "last"] = "all"
    preference: Literal["chosen", "both"] = "chosen"
    on_dropped: Literal["error", "keep", "skip"] = "error"
    allow_special: bool = False
    columns: Mapping[str, str] = field(default_factory=dict)
    metadata: Sequence[str] = ()
    image_folder: str | os.PathLike[str] | None = None
    allow_outside_images: bool = False
    max_image_size: int | None = None
    records: bool = True

    def __post_init__(self) -> None:
        for name in ("overlong", "turns", "preference", "on_dropped"):
            check_choice(name, getattr(self, name), get_args(get_type_hints(ConversionOptions)[name]))
        if self.max_length is not None:
            check_count("max_length", self.max_length, minimum=2)
        if self.max_image_size is not None:
            check_count("max_image_size", self.max_image_size)
        for name in self.columns:
            check_choice("a field in columns", name, COLUMNS)
        if isinstance(self.metadata, str):
            raise ConfigError(f"metadata is {self.metadata!r}, but it must be a list of column names.")
        if self.image_folder is not None and not Path(self.image_folder).expanduser().is_dir():
            raise ConfigError(f"image_folder is {os.fspath(self.image_folder)!r}, which is not a folder.")
        if not isinstance(self.date, datetime.date):
            raise ConfigError(f"date is {self.date!r}, but it must be a datetime.date.")
