"""Filtering, deduplicating, splitting and joining datasets. A group is always kept or dropped whole."""

from datastream.select.selection import SelectionReport, select_dataset
from datastream.select.splitting import split_dataset

__all__ = ["SelectionReport", "select_dataset", "split_dataset"]
