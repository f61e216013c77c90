"""The index has moved to `datastream.sample.index`."""

from datastream.sample.index import IMAGE_INDEX_SCHEMA, SampleIndex, stored_spans, with_spans

__all__ = ["IMAGE_INDEX_SCHEMA", "SampleIndex", "stored_spans", "with_spans"]
