import json
import struct
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st

from datastream import Channel, Sample, Samples, wire, write_dataset
from datastream.errors import ConfigError, WireError
from tests.strategies import USER_CHANNELS, any_sample, bits
from tests.test_schemas import GOLDEN_CHANNELS, GOLDEN_SAMPLES
from tests.wire.helpers import mutations

COMPRESSIONS = [None, "zstd", "lz4"]
RICH = Samples(
    [*GOLDEN_SAMPLES, Sample([8, 9], 1, channels={"is_tool_output": [True], "routed_experts": np.ones((2, 2, 1))})],
    GOLDEN_CHANNELS,
)


def plain_arrow(table, compression=None, rows=None):
    """What another Arrow library would write: no checksum, so that every later check has to do its own work."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as writer:
        writer.write_table(table, rows)
    return sink.getvalue().to_pybytes()


@given(st.lists(any_sample(), max_size=4), st.sampled_from(COMPRESSIONS))
def test_any_samples_come_back_with_the_same_bits(samples, compression):
    samples = Samples(samples, USER_CHANNELS)
    decoded = wire.decode(wire.encode(samples, compression=compression))
    assert (list(map(bits, decoded)), decoded.channels) == (list(map(bits, samples)), samples.channels)


@pytest.mark.parametrize("compression", COMPRESSIONS)
@pytest.mark.parametrize(
    "samples",
    [[], [Sample([1, 2, 3], 2, loss_weights=[0.1, 1e-30])], [Sample(np.arange(1_200_000), 1)]],
    ids=["empty", "small floats", "over 4 MB"],
)
def test_a_list_of_samples_comes_back(samples, compression):
    assert list(map(bits, wire.decode(wire.encode(samples, compression=compression)))) == list(map(bits, samples))


@pytest.mark.parametrize("convert", [bytes, bytearray, memoryview, pa.py_buffer])
def test_decoding_copies_no_token(convert):
    data = convert(wire.encode(RICH))
    assert np.shares_memory(wire.decode(data).chunk(0).columns["tokens"].values, np.frombuffer(data, np.uint8))


def test_bytes_at_an_odd_address_give_aligned_arrays():
    decoded = wire.decode(memoryview(b"x" + wire.encode(RICH))[1:])
    assert decoded == RICH
    assert all(column.values.flags.aligned for column in decoded.chunk(0).columns.values())


@pytest.mark.parametrize("compression", COMPRESSIONS)
def test_plain_arrow_reads_and_writes_the_bytes_and_they_have_the_shards_schema(tmp_path, compression):
    data = bytes(wire.encode(RICH, compression=compression))
    table = pa.ipc.open_stream(data).read_all()
    assert table["tokens"].to_pylist() == [sample.tokens.tolist() for sample in RICH]
    assert table.schema.equals(write_dataset(tmp_path, RICH).schema, check_metadata=True)
    assert wire.decode(plain_arrow(table, compression, rows=2)) == RICH
    digits = pa.ipc.open_stream(data).read_next_batch_with_custom_metadata().custom_metadata[b"datastream.xxh3"]
    assert digits.decode() == xxhash.xxh3_64_hexdigest(data.replace(digits, b""))


def test_samples_in_very_many_chunks_can_be_encoded():
    batch = Samples([Sample([1, 2], 1)]).chunk(0).batch
    assert len(wire.decode(wire.encode(Samples.from_checked([batch] * 4097, ())))) == 4097


def test_every_truncation_is_refused():
    data = plain_arrow(RICH.table, rows=3)
    for cut in [*(data[:size] for size in range(len(data))), data + b"\0", data + data]:
        with pytest.raises(WireError):
            wire.decode(cut)


@pytest.mark.parametrize("compression", COMPRESSIONS)
def test_mutated_bytes_never_give_other_samples(compression):
    refused = 0
    for data in mutations(bytes(wire.encode(RICH, compression=compression)), 2000, seed=0):
        try:
            assert wire.decode(data) == RICH
        except WireError:
            refused += 1
    assert refused > 1990


@pytest.mark.parametrize("compression", COMPRESSIONS)
def test_mutated_bytes_without_a_checksum_give_a_wire_error_or_valid_samples(compression):
    accepted = 0
    for data in mutations(plain_arrow(RICH.table, compression), 1500, seed=1):
        try:
            samples = wire.decode(data, max_bytes=1 << 20)
        except WireError:
            continue
        accepted += 1
        assert Samples(list(samples), samples.channels) == samples  # each `Sample` checks itself
    assert 0 < accepted < 750


@pytest.mark.parametrize("compression", ["zstd", "lz4"])
def test_the_limit_holds_after_decompression_and_before_any_allocation(compression):
    data = plain_arrow(Samples([Sample(np.zeros(1 << 20, np.int32), 1)]).table, compression)
    assert len(data) < 1 << 16
    with pytest.raises(WireError, match=r"unpacks to 4\d{6} bytes, but the limit is 65536"):
        wire.decode(data, max_bytes=1 << 16)
    with pytest.raises(WireError, match=f"has {len(data)} bytes"):
        wire.decode(data, max_bytes=len(data) - 1)
    with pytest.raises(WireError, match=r"unpacks to \d{13} bytes"):
        wire.decode(data.replace(struct.pack("<q", 4 << 20), struct.pack("<q", 1 << 40)))


def changed(name, values, kind=None):
    table = Samples([Sample([1, 2, 3], 2, loss_mask=[1, 1], advantages=[1, 1])]).table
    field = table.field(name).with_type(kind or table.field(name).type)
    return plain_arrow(table.set_column(table.schema.get_field_index(name), field, pa.array([values], field.type)))


def declaring(**metadata):
    table = Samples([Sample([1], 1)]).table
    stored = json.loads(table.schema.metadata[b"datastream"]) | metadata
    return plain_arrow(table.replace_schema_metadata({"datastream": json.dumps(stored)}))


BEYOND_LIMITS = {
    "declares 257 channels": lambda: Samples([Sample([1], 1)], [Channel(f"c{n}", "int8") for n in range(257)]),
    "channel wide has the shape": lambda: Samples([Sample([1], 1)], [Channel("wide", "int8", (2**30, 2**30))]),
    "sample 1: metadata is over the limit": lambda: [Sample([1], 1), Sample([1], 1, metadata="x" * (17 << 20))],
}


@pytest.mark.parametrize("message", BEYOND_LIMITS)
def test_what_decode_would_refuse_is_refused_by_encode(message):
    with pytest.raises(WireError, match=message):
        wire.encode(BEYOND_LIMITS[message]())


BAD_INPUTS = {
    "given a str": lambda: "text",
    "given a NoneType": lambda: None,
    "no Arrow IPC message starts at byte 0": lambda: b"\x80\x04\x95 a pickle",
    "no datastream metadata": lambda: plain_arrow(pa.table({"tokens": [[1]]})),
    "format version 4.*Upgrade": lambda: declaring(format_version=4),
    "must be 2 if it has an image processor": lambda: declaring(format_version=2),
    "column 0 is tokens: list<item: int64>": lambda: changed("tokens", [1, 2, 3], pa.list_(pa.int64())),
    "status: dictionary.* but it must be status: string": lambda: changed(
        "status", "failed", pa.dictionary(pa.int8(), pa.string())
    ),
    r"sample 0: loss_mask\[1\] is 2": lambda: changed("loss_mask", [1, 2]),
    r"sample 0: tokens\[1\] is -1": lambda: changed("tokens", [1, -1, 3]),
    r"sample 0: advantages\[0\] is nan": lambda: changed("advantages", [np.nan, 1]),
    r"sample 0: advantages\[1\] is null": lambda: changed("advantages", [1, None]),
    "sample 0: advantages has 1 values": lambda: changed("advantages", [1]),
    "sample 0: status is 'done'": lambda: changed("status", "done"),
    "sample 0: metadata is not JSON": lambda: changed("metadata", "[" * 100_000),
    "sample 0: metadata is over the limit": lambda: changed("metadata", json.dumps("x" * (16 << 20))),
    "more than 4096 record batches": lambda: plain_arrow(pa.table({"x": range(4097)}), rows=1),
    "declares 257 channels": lambda: plain_arrow(BEYOND_LIMITS["declares 257 channels"]().table),
    "channel wide has the shape": lambda: plain_arrow(BEYOND_LIMITS["channel wide has the shape"]().table),
}


@pytest.mark.parametrize("message", BAD_INPUTS)
def test_bad_input_is_refused_with_its_cause(message):
    data = BAD_INPUTS[message]()
    with pytest.raises(WireError, match=message):
        wire.decode(data)


def test_an_unknown_compression_is_refused():
    with pytest.raises(ConfigError, match="'zstd', 'lz4'"):
        wire.encode([], compression="gzip")


def test_a_rollout_worker_imports_no_heavy_library():
    code = "import sys; from datastream import rollout, wire; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"datastream.wire", "torch", "transformers", "datasets"}.intersection(loaded) == {"datastream.wire"}
