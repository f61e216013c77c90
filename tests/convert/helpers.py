import itertools
import json
import re
import warnings
from importlib.metadata import distribution
from pathlib import Path

import pytest
import tokenizers
from transformers import PreTrainedTokenizerFast

from datastream import DatastreamWarning
from datastream.convert import Converter
from tests.oracle import target_positions

TEMPLATES = Path(distribution("trl").locate_file("trl/chat_templates"))
IGNORE_COUNTS = pytest.mark.filterwarnings(r"ignore:(records|samples|rejected answers|bad records|truncated samples)\b")
"""For tests that read the report, and not the warnings that are made from it."""


def byte_tokenizer(template=None):
    """A token for each byte, and a control token for each tag that the template mentions."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({byte: number for number, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    tags = sorted(set(re.findall(r"<[|\uff5c/]?[\w\u2581|\uff5c]+>|\[/?[A-Z_]+\]", template or "")))
    backend.add_special_tokens([tag for tag in tags if "think" not in tag])
    backend.add_tokens([tag for tag in tags if "think" in tag])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template)


def real_template(name):
    return byte_tokenizer((TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8"))


def chat(*turns):
    return [dict(zip(("role", "content", "weight"), turn, strict=False)) for turn in turns]


def convert(tokenizer, *records, **options):
    converter = Converter(tokenizer, **options)
    return [sample for number, record in enumerate(records) for sample in quiet(converter.samples, record, number)]


def quiet(function, *arguments, **options):
    """For tests that are not about warnings."""
    with warnings.catch_warnings(action="ignore", category=DatastreamWarning):
        return function(*arguments, **options)


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def trained_text(tokenizer, sample):
    """The text of each run of targets."""
    runs = itertools.groupby(enumerate(target_positions(sample)), lambda pair: pair[1] - pair[0])
    return [tokenizer.decode([sample.tokens[position] for _, position in run]) for _, run in runs]
