"""The account of a conversion."""

import msgspec

_MAX_NAMES = 100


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
    skipped_for: dict[str, int] = {}
    dropped_content: dict[str, int] = {}
    """For each kind of content that the template leaves out, the records that were written without it."""
    unused_fields: dict[str, int] = {}
    missing_columns: dict[str, int] = {}
    """For each column that the options name, the records that lack it."""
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
