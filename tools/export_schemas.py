"""Write schemas/ from the code: python -m tools.export_schemas. The golden files are never written again."""

from pathlib import Path

import msgspec

from datastream.sample.channel import BUILT_IN
from datastream.sample.images.settings import ImageSettings
from datastream.sample.index import IMAGE_INDEX_SCHEMA, INDEX_SCHEMA
from datastream.sample.schema import SchemaMetadata, sample_schema
from datastream.store.manifest import Manifest
from datastream.store.record_files import KEYS_SCHEMA, RECORDS_SCHEMA

FOLDER = Path(__file__).parent.parent / "schemas"


def _null_last(schema):
    """Versions of msgspec order a union's members differently."""
    if not isinstance(schema, dict):
        return schema
    if "anyOf" in schema:
        schema["anyOf"].sort(key=lambda member: member == {"type": "null"})
    return {key: _null_last(value) for key, value in schema.items()}


def json_schema(kind):
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema", **msgspec.json.schema(kind)}
    return msgspec.json.format(msgspec.json.encode(_null_last(schema), order="sorted")) + b"\n"


def arrow_schemas():
    return {
        "sample": sample_schema(BUILT_IN.values(), BUILT_IN),
        "index": INDEX_SCHEMA,
        "sample-with-images": sample_schema(BUILT_IN.values(), BUILT_IN, ImageSettings("qwen_vl", {}, 0)),
        "index-with-images": IMAGE_INDEX_SCHEMA,
        "keys": KEYS_SCHEMA,
        "records": RECORDS_SCHEMA,
    }


def text_files():
    kinds = {"manifest": Manifest, "sample-metadata": SchemaMetadata}
    files = {f"{name}.schema.json": json_schema(kind) for name, kind in kinds.items()}
    for name, schema in arrow_schemas().items():
        lines = (f"{field.name}: {field.type}{'' if field.nullable else ' not null'}\n" for field in schema)
        files[f"{name}.txt"] = "".join(lines).encode()
    return files


if __name__ == "__main__":
    for name, content in text_files().items():
        (FOLDER / name).write_bytes(content)
    for name, schema in arrow_schemas().items():
        (FOLDER / f"{name}.arrows").write_bytes(schema.serialize())
