"""From files to conversations to tokens and weights, and ways to look at the result."""

from datastream.convert.converter import Converter
from datastream.convert.inspect.export import export_dataset
from datastream.convert.inspect.showing import show_html, show_text
from datastream.convert.inspect.stats import dataset_stats
from datastream.convert.inspect.template_check import check_template
from datastream.convert.job.conversion import convert_dataset
from datastream.convert.options import ConversionOptions
from datastream.convert.report import ConversionReport

__all__ = [
    "ConversionOptions",
    "ConversionReport",
    "Converter",
    "check_template",
    "convert_dataset",
    "dataset_stats",
    "export_dataset",
    "show_html",
    "show_text",
]
