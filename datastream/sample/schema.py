"""The Arrow schema of samples, shared by memory and shards."""

import functools
import operator
from collections.abc import Collection, Iterable

import msgspec
import pyarrow as pa

from datastream.errors import FormatError, SampleError
from datastream.sample.channel import TOKENS, Channel, Describes, DTypeName, Span
from datastream.sample.images.column import IMAGES, IMAGES_FIELD, ImageColumn, has_image_column, image_array
from datastream.sample.images.settings import ImageSettings
from datastream.sample.versions import ARROW_ROWS, rows_version

METADATA_KEY = b"datastream"


REWARD_PART = pa.struct([("name", pa.string()), ("value", pa.float64())])
ADAPTER = pa.struct(
    [("name", pa.string()), ("slot", pa.int64()), ("registration_id", pa.string()), ("serving_version", pa.int64())]
)
RECORD_FIELDS = [
    pa.field("reward", pa.float64()),
    pa.field("reward_parts", pa.list_(REWARD_PART)),  # not a map, which `datasets` cannot read
    pa.field("group_id", pa.string()),
    pa.field("rollout_id", pa.string()),
    pa.field("status", pa.string(), nullable=False),
    pa.field("weight_versions", pa.list_(pa.int64()), nullable=False),
    pa.field("adapter", ADAPTER),
    pa.field("metadata", pa.string()),
]


_name_of = functools.cache(operator.attrgetter("name"))  # NumPy works out a dtype's name anew each time


class ChannelSpec(msgspec.Struct, frozen=True):
    """The declaration of a channel, as it is stored."""

    name: str
    dtype: DTypeName
    shape: tuple[int | None, ...]
    fill: int | float
    default: int | float | None
    span: Span
    describes: Describes

    @classmethod
    def of(cls, channel: Channel) -> "ChannelSpec":
        return msgspec.convert(vars(channel) | {"dtype": _name_of(channel.dtype)}, cls)

    def channel(self) -> Channel:
        return Channel(**msgspec.structs.asdict(self))


class SchemaMetadata(msgspec.Struct, frozen=True, omit_defaults=True):
    """The JSON under the key "datastream" in the Arrow schema's metadata."""

    format_version: int
    channels: list[ChannelSpec]
    image_processor: ImageSettings | None = None


def channel_type(channel: Channel) -> pa.DataType:
    # Arrow packs booleans into bits, which a slice cannot copy.
    value = pa.uint8() if channel.dtype.kind == "b" else pa.from_numpy_dtype(channel.dtype)
    for size in reversed(channel.shape):
        value = pa.list_(value) if size is None else pa.list_(value, size)
    return pa.list_(value)


def sample_schema(
    channels: Iterable[Channel], stored: Collection[str], image_processor: ImageSettings | None = None
) -> pa.Schema:
    """Return the schema that declares `channels` and has a column for those named in `stored`.

    With an `image_processor`, it also has the column of images.
    """
    channels = list(channels)
    if image_processor and any(channel.name == IMAGES for channel in channels):
        raise SampleError(f"a channel cannot be named {IMAGES!r} in data that has images. Give it another name.")
    specs = [ChannelSpec.of(channel) for channel in channels]
    version = rows_version(image_processor is not None, any(channel.is_ragged for channel in channels))
    metadata = SchemaMetadata(version, specs, image_processor)
    columns = tuple(channel for channel in channels if channel.name in stored)
    return _schema(columns, image_processor is not None, msgspec.json.encode(metadata))


@functools.lru_cache(maxsize=16)
def _schema(columns: tuple[Channel, ...], has_images: bool, metadata: bytes) -> pa.Schema:
    return pa.schema(
        [
            pa.field(TOKENS.name, channel_type(TOKENS), nullable=False),
            pa.field("response_length", pa.int32(), nullable=False),
            *(pa.field(channel.name, channel_type(channel)) for channel in columns),
            *RECORD_FIELDS,
            *([IMAGES_FIELD] if has_images else []),
        ],
        metadata={METADATA_KEY: metadata},
    )


def declared_channels(schema: pa.Schema) -> list[Channel]:
    """Return the channels that a schema's metadata declares."""
    stored = (schema.metadata or {}).get(METADATA_KEY)
    return [] if stored is None else list(_parsed(stored)[0])


def image_processor_of(schema: pa.Schema) -> ImageSettings | None:
    stored = (schema.metadata or {}).get(METADATA_KEY)
    return None if stored is None else _parsed(stored)[1]


@functools.lru_cache(maxsize=16)  # a queue sees the same few with every put
def _parsed(stored: bytes) -> tuple[tuple[Channel, ...], ImageSettings | None]:
    metadata = ARROW_ROWS.decode(stored, SchemaMetadata, "the Arrow schema")
    channels = tuple(spec.channel() for spec in metadata.channels)
    if metadata.format_version != rows_version(bool(metadata.image_processor), any(c.is_ragged for c in channels)):
        raise FormatError(
            "the Arrow schema's format version must be 2 if it has an image processor, 3 if it has a ragged channel, "
            "and 1 otherwise."
        )
    return channels, metadata.image_processor


def widen(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """Return the batch under a schema with more channels, which its samples leave unset."""
    if batch.schema.equals(schema, check_metadata=True):
        return batch
    present = set(batch.schema.names)
    assert has_image_column(schema) or not has_image_column(batch.schema), "the images would be lost"
    columns = [batch[field.name] if field.name in present else _unset(field, len(batch)) for field in schema]
    return pa.RecordBatch.from_arrays(columns, schema=schema)


def _unset(field: pa.Field, count: int) -> pa.Array:
    return image_array([()] * count, []) if field == IMAGES_FIELD else pa.nulls(count, field.type)


def trimmed(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Return the batch without the images that none of its rows use. If they use none, it is a batch of text."""
    if not has_image_column(batch.schema):
        return batch
    images = ImageColumn(batch[IMAGES])
    if len(images.numbers):
        return batch.set_column(batch.schema.get_field_index(IMAGES), IMAGES_FIELD, images.trimmed())
    return widen(batch.drop_columns(IMAGES), sample_schema(declared_channels(batch.schema), batch.schema.names))
