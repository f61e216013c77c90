"""The account of a conversion."""

import warnings

import msgspec

from datastream.errors import DatastreamWarning

_MAX_NAMES = 100
_MOST_FIELDS = 10


class ConversionReport(msgspec.Struct):
    """What a conversion did. It accounts for every record: `read == written + skipped + bad`."""

    read: int = 0
    written: int = 0
    skipped: int = 0
    bad: int = 0
    resumed: int = 0
    """Records whose result was taken from an interrupted run."""
    samples: int = 0
    tokens: int = 0
    targets: int = 0
    split: int = 0
    """Conversations that became several samples of one rollout."""
    truncated: int = 0
    without_targets: int = 0
    rejected_answers: int = 0
    """Answers that the data calls bad: those that were kept under `preference="both"`, or otherwise left out."""
    conversations: int = 0
    """Records that were written through the chat template."""
    empty_answers: int = 0
    """Records with a trained assistant message that says nothing, and so teaches the model to stop at once."""
    null_arguments: int = 0
    """Records with a tool call that has a null argument, which may be a table's filler for another call's argument."""
    special_text: int = 0
    """Records in which the text of a control token was kept as text."""
    failed_for: dict[str, int] = {}
    """For each finish reason that is not known to be good, the records with such an answer, which is not trained."""
    skipped_for: dict[str, int] = {}
    dropped_content: dict[str, int] = {}
    """For each kind of content that the template leaves out, the records that were written without it."""
    unused_fields: dict[str, int] = {}
    missing_columns: dict[str, int] = {}
    """For each column that the options name, the records that lack it."""
    template_variables: dict[str, int] = {}
    """For each `name=JSON` that the template read, the records that were rendered with it."""
    converted_again: int = 0
    """Records that came from a dataset."""
    date: str | None = None
    """The day that the template was given as today's, if it asks for one."""
    unread_files: list[str] = []
    """What the input's folders hold besides the files that were read."""
    unused_options: list[str] = []
    """Options that were given, and had nothing to act on."""
    images: int = 0
    """An image counts once for each place that it has in a sample."""

    def add(self, other: "ConversionReport") -> None:
        for name, value in zip(self.__struct_fields__, msgspec.structs.astuple(other), strict=True):
            if not value:
                continue
            if isinstance(value, int):
                setattr(self, name, getattr(self, name) + value)
            elif isinstance(value, dict):
                counts = getattr(self, name)
                for key, count in value.items():
                    if key in counts or len(counts) < _MAX_NAMES:  # records may have ever new fields
                        counts[key] = counts.get(key, 0) + count

    def warn_of_options(self, preference: str, bad_records: object) -> None:
        """Warn of what the options left out or cut, and of options that did nothing."""
        for option in self.unused_options:
            flag = "--" + option.replace("template_variables.", "template-variable ")
            name, space, variable = flag.partition(" ")
            _warn(f"{name.replace('_', '-')}{space}{variable} had nothing to act on.")
        counts = {f"bad records, set aside in {bad_records}": self.bad}
        counts |= {f"records skipped for {reason}": count for reason, count in self.skipped_for.items()}
        if preference == "chosen":
            counts["rejected answers left out (--preference both keeps them)"] = self.rejected_answers
        counts |= {f"records kept though the template drops {what}": n for what, n in self.dropped_content.items()}
        _warn_of(counts | {"truncated samples": self.truncated})

    def warn_of_records(self) -> None:
        """Warn of what in the records was not used, or is seldom meant."""
        unused = sorted(self.unused_fields.items(), key=lambda item: -item[1])
        counts = {
            **{f"records whose answer ended with {why!r}, and is not trained": n for why, n in self.failed_for.items()},
            "records with an empty assistant message, which teaches the model to stop at once": self.empty_answers,
            "records whose tool calls have a null argument, which is trained as null": self.null_arguments,
            "samples in which no token is trained": self.without_targets,
            "records in which a special token's text was kept as plain text (see --allow-special)": self.special_text,
            **{f"records without the column {name!r}": count for name, count in self.missing_columns.items()},
            **{f"records whose field {name!r} was not used": count for name, count in unused[:_MOST_FIELDS]},
            "more fields that were not used (--json lists them)": len(unused[_MOST_FIELDS:]),
        }
        _warn_of(counts)


def _warn_of(counts: dict[str, int]) -> None:
    for what, count in counts.items():
        if count:
            _warn(f"{what}: {count:,}.")


def _warn(message: str) -> None:
    warnings.warn(message, DatastreamWarning, stacklevel=5)
