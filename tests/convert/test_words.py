import json

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from datastream import DatastreamError, open_dataset
from datastream.convert import convert_dataset
from datastream.convert.chat.words import WordCache, tokenizes_by_word

CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
OTHERS = r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
FRAGMENTS = [
    *" \n\r\t\xa0\x1c\x85\x04.,'_-<|>/=aZ19é中🙂\u0301",
    "  ",
    " the",
    "'s",
    "200",
    "<|im_end|>",
    "<a1.b>",
    "<m>",
    "\n    ",
    "x_y",
    "(<m>",
    "):\n",
]


def split_by(pattern):
    bytes_only = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), bytes_only])


def variant(smollm, added=(), **steps):
    backend = tokenizers.Tokenizer.from_str(smollm.backend_tokenizer.to_str())
    backend.post_processor = None
    backend.add_tokens(list(added))
    for name, step in steps.items():
        setattr(backend, name, step)
    return backend


@pytest.fixture(scope="module")
def backends(smollm):
    added = ["<a1.b>", AddedToken("<m>", lstrip=True), "   "]
    by_regex = split_by(CONTRACTION + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|" + OTHERS)
    backends = [variant(smollm), variant(smollm, added, pre_tokenizer=by_regex, normalizer=normalizers.NFC())]
    backends += [variant(smollm, added[:2], pre_tokenizer=by_regex), variant(smollm, added[:2])]
    assert all(map(tokenizes_by_word, backends))
    return [(b, WordCache(b)) for b in backends]


def assert_as_the_tokenizer(backends, text):
    for backend, words in backends:
        expected, (ids, characters) = backend.encode(text), words.tokenize(text)
        assert ids.tolist() == expected.ids
        assert list(map(characters, range(len(ids)))) == expected.offsets


@settings(max_examples=500)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=30).map("".join))
def test_words_give_the_tokens_and_offsets_of_the_whole_text(backends, text):
    assert_as_the_tokenizer(backends, text)


def test_real_text_with_room_for_few_words(backends, corpus, monkeypatch):
    monkeypatch.setattr("datastream.convert.chat.words._MAX_KEPT", 2000)
    for name, field in (("chat/c4_demo.jsonl", "text"), ("gsm8k/test.jsonl", "answer")):
        for line in (corpus / name).read_bytes().splitlines()[:40]:
            assert_as_the_tokenizer(backends, json.loads(line)[field])
    assert all(len(words._words) <= 2000 for _, words in backends)


@pytest.mark.parametrize(
    "change",
    [
        {"pre_tokenizer": pre_tokenizers.ByteLevel(add_prefix_space=True)},
        {"pre_tokenizer": pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)},
        {"pre_tokenizer": split_by(r"\p{L}+(?: \p{L}+)*|\p{N}|" + OTHERS)},
        {"pre_tokenizer": split_by(r" ?\p{N}+(?:,\p{N}+)*| ?\p{L}+|" + OTHERS)},
        {"pre_tokenizer": split_by(r" ?\p{L}+\n?|\p{N}|" + OTHERS)},
        {"pre_tokenizer": split_by(r" ?\p{L}+|-?\p{N}+|" + OTHERS)},
        {"normalizer": normalizers.Strip()},
        {"added": ["New York"]},
        {"added": ["a.b"]},
        {"added": [AddedToken("<r>", rstrip=True)]},
    ],
)
def test_a_tokenizer_that_reaches_across_words_gets_whole_texts(smollm, change):
    assert not tokenizes_by_word(variant(smollm, **change))


def test_a_tokenizer_that_the_probes_misjudge_is_caught_on_the_real_text(smollm, tmp_path, monkeypatch):
    backend = variant(smollm, pre_tokenizer=split_by(r" New York| ?\p{L}+|\p{N}|" + OTHERS))
    backend.model = tokenizers.models.BPE(
        smollm.get_vocab() | {"\u0120New\u0120York": len(smollm)}, [], ignore_merges=True
    )
    assert tokenizes_by_word(backend)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend)
    records = [{"text": text} for text in ["in a town " * 20] * 300 + ["in New York " * 20] * 300]
    with pytest.raises(DatastreamError, match="DATASTREAM_WORD_CACHE=0"):
        convert_dataset(records, tmp_path / "out", tokenizer=tokenizer, workers=1)
    monkeypatch.setenv("DATASTREAM_WORD_CACHE", "0")
    assert convert_dataset(records, tmp_path / "out", tokenizer=tokenizer, workers=1).resumed == 0
    assert open_dataset(tmp_path / "out")[300].tokens.tolist() == backend.encode(records[300]["text"]).ids
