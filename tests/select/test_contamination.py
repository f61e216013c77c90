import json
import random
import re

import pytest

from datastream import open_dataset, write_dataset
from datastream.convert import Converter
from datastream.errors import ConfigError
from datastream.select import select_dataset
from tests.convert.helpers import byte_tokenizer, chat, real_template

PLAIN = (
    "Below is an instruction that describes a task, so write a response that completes the request well.\n"
    "{% for m in messages %}### {{ m.role }} says: {{ m.content }}{{ eos_token if m.role == 'assistant' }}\n"
    "{% endfor %}{% if add_generation_prompt %}### assistant says: {% endif %}"
)


def words(seed, count=20):
    rng = random.Random(seed)
    return ["".join(rng.choices("abcdefgh", k=5)) for _ in range(count)]


def ask(question, answer="Yes.", system=None):
    turns = [("system", system)] * bool(system) + [("user", question), ("assistant", answer)]
    return {"messages": chat(*((role, text if isinstance(text, str) else " ".join(text)) for role, text in turns))}


def stored(path, tokenizer, records):
    converter = Converter(tokenizer, metadata=["n"])
    samples = [s for n, record in enumerate(records) for s in converter.samples(record | {"n": n}, n)]
    return write_dataset(path, samples, origin=converter.origin)


def dropped(folder, tokenizer, train, *tests, **options):
    train = [*train, ask("Hello.")]
    tests = [stored(folder / f"test{n}", tokenizer, test) for n, test in enumerate(tests)]
    select_dataset(stored(folder / "train", tokenizer, train), folder / "out", decontaminate=tests, tokenizer=tokenizer)
    return sorted(set(range(len(train))) - {sample.metadata["n"] for sample in open_dataset(folder / "out")})


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3", "llama3_1", "gemma3", "plain"])
def test_thirteen_words_of_a_prompt_are_overlap_and_the_templates_words_are_not(tmp_path, template):
    tokenizer = byte_tokenizer(PLAIN) if template == "plain" else real_template(template)
    question, answer = words(0), words(1)
    train = [
        ask(question[:13]),
        ask("Tell me.", ["So:", *question[7:]]),
        ask(",  ".join(question[3:16]).upper()),
        {"text": " ".join(question)},
        ask(question[:12]),
        ask(question[8:]),
        ask([*question[:10], "other", *question[10:]]),
        ask(words(2), answer),
    ]
    assert dropped(tmp_path, tokenizer, train, [ask(question, answer)]) == [0, 1, 2, 3]


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3", "llama3_1"])
def test_a_short_prompt_that_has_only_its_tokens_is_matched_whole(tmp_path, template):
    tokenizer, test = real_template(template), [ask(words(n, 6)) for n in range(6)] + [ask(words("long"))]
    train = [ask(words(0, 6)), ask(words(0, 5)), *[ask(words("long"))] * 5]
    assert dropped(tmp_path, tokenizer, train, test) == [0, 2, 3, 4, 5, 6]
    report = select_dataset(
        tmp_path / "train", tmp_path / "counted", decontaminate=tmp_path / "test0", tokenizer=tokenizer
    )
    assert report.short_prompts == 0


@pytest.mark.parametrize(("in_train", "in_test", "is_overlap"), [(1, 1, True), (6, 1, False), (1, 6, False)])
def test_a_system_prompt_is_no_overlap_if_many_samples_have_it(tmp_path, in_train, in_test, is_overlap):
    system = words("system")
    test = [ask(words(n), system=system) for n in range(in_test)] + [ask(words("other"))]
    train = [ask(words(0))] + [ask(words(0, 2) + words(100 + n), system=system) for n in range(in_train)]
    assert dropped(tmp_path, real_template("qwen2_5"), train, test) == ([0, 1] if is_overlap else [0])


def test_an_instruction_before_every_question_is_no_overlap_but_a_question_that_is_leaked_often_is(tmp_path):
    instruction, questions = words("instruction"), [["how", *words(n)] for n in range(4)]
    test = [ask(instruction + question) for question in questions + questions[:1] * 20]
    train = [ask([*instruction, *questions[0][:5]]), *(ask(questions[0] + words(n, 3)) for n in range(20))]
    assert dropped(tmp_path, real_template("gemma3"), train, test) == list(range(1, 21))


def test_later_turns_plain_text_chinese_and_several_test_sets_count(tmp_path):
    chinese = "一只青蛙每天跳三米请问它七天一共能跳多少米"
    talk = {"messages": ask("Hi.")["messages"] + ask(words(0))["messages"]}
    train = [ask(words(0)), ask(words(1)), ask(f"问题:{chinese[:13]}"), ask(chinese[:12])]
    tests = [talk, ask(chinese)], [{"text": " ".join(words(1))}]
    assert dropped(tmp_path, real_template("qwen2_5"), train, *tests) == [0, 1, 2]


def test_datasets_need_a_tokenizer_but_not_the_same_one(tmp_path, smollm):
    train = stored(tmp_path / "train", smollm, [ask(words(0)), ask(words(1))])
    other = real_template("gemma3")
    test = [s for record in (ask(words(0)), ask("Too short.")) for s in Converter(other).samples(record)]
    with pytest.raises(ConfigError, match="does not record its tokenizer"):
        select_dataset(train, tmp_path / "out", decontaminate=test)
    report = select_dataset(train, tmp_path / "out", decontaminate=test, tokenizer=other)
    assert (open_dataset(tmp_path / "out"), report.short_prompts) == (train[1:], 0)


def test_real_questions_are_dropped_as_by_a_loop_over_their_words(tmp_path, smollm, corpus):
    rows = [json.loads(line) for line in (corpus / "gsm8k" / "test.jsonl").read_text().splitlines()][:900]

    def runs(text):
        found = re.findall(r"[^\W_]+", re.sub(r"['\u2019]|(?<=\d)[.,](?=\d)", "", text.lower()))
        return {tuple(found[n : n + 13]) for n in range(len(found) - 12)}

    train, test = rows[:500], rows[480:]
    asked = set().union(*(runs(row["question"]) for row in test))
    expected = [n for n, row in enumerate(train) if asked & (runs(row["question"]) | runs(row["answer"]))]
    assert len(expected) >= 20
    records = ([ask(row["question"], row["answer"]) for row in part] for part in (train, test))
    assert dropped(tmp_path, smollm, *records) == expected
