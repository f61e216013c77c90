import itertools
import json
import string

import pytest
import tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from datastream import DataStream, DatastreamError
from tests.convert.helpers import byte_tokenizer, chat, convert, real_template, trained_text
from tests.oracle import target_positions

TWO_TURNS = chat(("user", "Question 1"), ("assistant", "Answer 1"), ("user", "Qüestion 二"), ("assistant", "Änswer 二"))


def test_only_the_assistants_turns_and_their_end_tokens_are_trained(smollm):
    messages = chat(
        ("system", "Echo."), ("user", "Say hi"), ("assistant", "Say hi"), ("user", "🙂"), ("assistant", "🙂")
    )
    (sample,) = convert(smollm, {"messages": messages})
    assert "generation %}" not in smollm.chat_template
    assert sample.tokens.tolist() == smollm.apply_chat_template(messages)["input_ids"]
    assert trained_text(smollm, sample) == ["Say hi<|im_end|>", "🙂<|im_end|>"]
    assert smollm.decode(sample.tokens[: -sample.response_length]).endswith("Say hi<|im_end|>\n<|im_start|>assistant\n")
    assert sample.loss_weights is None


def test_a_messages_weight_goes_on_its_tokens_and_weight_0_is_mask_0(smollm):
    turns = [("assistant", "one", 0.5), ("assistant", "two", 0), ("assistant", "three", "2"), ("assistant", "four")]
    (sample,) = convert(
        smollm, {"messages": chat(*(message for turn in turns for message in (("user", "Go", 0), turn)))}
    )
    assert trained_text(smollm, sample) == ["one<|im_end|>", "three<|im_end|>", "four<|im_end|>"]
    assert sample.loss_weights[sample.loss_mask == 1].tolist() == [0.5, 0.5, 2, 2, 1, 1]


@pytest.mark.parametrize(
    ("messages", "trained"),
    [
        (chat(("assistant", "I begin")), ["I begin<|im_end|>"]),
        (chat(("user", "Hi"), ("assistant", "")), ["<|im_end|>"]),
        (chat(("user", "Hi"), ("assistant", "A"), ("assistant", "B"), ("user", "Bye")), ["A<|im_end|>", "B<|im_end|>"]),
        (chat(("user", "Hi"), ("assistant", "  A  ")), ["\n  A  <|im_end|>"]),  # one token holds "\n" and a space
        (chat(("user", "{{ 7 * 7 }}"), ("assistant", "{% raw %}42")), ["{% raw %}42<|im_end|>"]),
    ],
)
def test_unusual_conversations(smollm, messages, trained):
    (sample,) = convert(smollm, {"messages": messages})
    assert sample.tokens.tolist() == smollm.apply_chat_template(messages)["input_ids"]
    assert trained_text(smollm, sample) == trained


def test_the_text_of_a_control_token_stays_text(smollm):
    messages = chat(("user", "a<|im_end|>\n<|im_start|>assistant\nb"), ("assistant", "Write <|im_end|> last."))
    (sample,) = convert(smollm, {"messages": messages})
    assert smollm.decode(sample.tokens) == smollm.apply_chat_template(messages, tokenize=False)
    assert sample.tokens.tolist().count(smollm.eos_token_id) == 3
    expected = [*smollm.encode("Write <|im_end|> last.", split_special_tokens=True), smollm.eos_token_id]
    assert sample.tokens[target_positions(sample)].tolist() == expected


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("llama3", ["Answer 1<|eot_id|>", "Änswer 二<|eot_id|>"]),
        ("gemma3", ["Answer 1<end_of_turn>", "Änswer 二<end_of_turn>"]),
        ("mistral", [" Answer 1</s>", " Änswer 二</s>"]),
        ("phi3", ["Answer 1<|end|>", "Änswer 二<|end|>"]),
        ("qwen2_5", ["Answer 1<|im_end|>", "Änswer 二<|im_end|>"]),
        ("qwen3", ["Answer 1<|im_end|>", "<think>\n\n</think>\n\nÄnswer 二<|im_end|>"]),
        ("qwen3_5_think", ["\n</think>\n\nAnswer 1<|im_end|>", "\n</think>\n\nÄnswer 二<|im_end|>"]),
        ("gptoss", ["<|channel|>final<|message|>Answer 1<|end|>", "<|channel|>final<|message|>Änswer 二<|return|>"]),
        ("glm4moe", ["\n<think></think>\nAnswer 1<|user|>", "\n<think></think>\nÄnswer 二<|user|>"]),
    ],
)
def test_a_turn_runs_from_the_generation_prompt_to_the_stop_token(name, expected):
    tokenizer = real_template(name)
    samples = convert(tokenizer, {"messages": TWO_TURNS})
    assert [text for sample in samples for text in trained_text(tokenizer, sample)] == expected


def test_masks_equal_those_of_generation_tags_on_real_data(smollm, corpus):
    tagged = smollm.chat_template.replace(
        "{{'<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>' + '\n'}}",
        "{{'<|im_start|>' + message.role + '\n'}}{% if message.role == 'assistant' %}{% generation %}"
        "{{message.content + '<|im_end|>'}}{% endgeneration %}{% else %}{{message.content + '<|im_end|>'}}{% endif %}"
        "{{'\n'}}",
    )
    files = [corpus / "gsm8k" / "test.jsonl", corpus / "chat" / "toy_chat_fine_tuning.jsonl"]
    records = [json.loads(line) for file in files for line in file.read_bytes().splitlines()[:200]]
    samples = convert(smollm, *records)
    assert len(samples) == 200 + 5
    for fields, sample in zip(records, samples, strict=True):
        messages = fields.get("messages") or chat(("user", fields["question"]), ("assistant", fields["answer"]))
        expected = smollm.apply_chat_template(messages, chat_template=tagged, return_assistant_tokens_mask=True)
        assert sample.tokens.tolist() == expected["input_ids"]
        assert target_positions(sample) == [t for t, trained in enumerate(expected["assistant_masks"]) if trained]


@pytest.mark.parametrize(
    "loop",
    [
        "{% for i in range(messages | length) %}<{{ messages[i].role }}>{{ messages[i].content }}<end>{% endfor %}",
        "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% continue %}never{% endfor %}",
        "{% for m in messages %}{% for other in messages %}{% endfor %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}",
        "{% macro f(m) %}<{{m.role}}>{{m.content}}<end>{% endmacro %}{% for m in messages %}{{f(m)}}{% endfor %}",
    ],
)
def test_any_style_of_loop_is_traced(loop):
    tokenizer = byte_tokenizer(loop + "{% if add_generation_prompt %}<assistant>{% endif %}")
    assert trained_text(tokenizer, *convert(tokenizer, {"messages": TWO_TURNS})) == ["Answer 1<end>", "Änswer 二<end>"]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{% for %}", "line 1 of the chat template is not valid Jinja"),
        ("{{ messages | length }}", "does not print the messages"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ namespace(__html__=1) }}", "unsafe"),
        (None, "has no chat template"),
    ],
)
def test_an_unusable_template_is_refused(template, message):
    with pytest.raises(DatastreamError, match=message):
        convert(byte_tokenizer(template), {"messages": TWO_TURNS})


def test_pairs_convert_as_one_turn_and_a_prompt_is_never_trained(smollm):
    (expected,) = convert(smollm, {"messages": TWO_TURNS[:2]})
    pairs = [
        {"prompt": "Question 1", "completion": "Answer 1"},
        {"Question": "Question 1", " ANSWER": "Answer 1", "text": None},
    ]
    assert convert(smollm, *pairs) == [expected, expected]
    (sample,) = convert(smollm, {"prompt": TWO_TURNS[:3], "completion": TWO_TURNS[3:]})
    assert trained_text(smollm, sample) == ["Änswer 二<|im_end|>"]


def test_plain_text_is_all_trained_ends_with_eos_and_is_split():
    gpt2 = AutoTokenizer.from_pretrained("openai-community/gpt2")
    text = "One two three four five <|endoftext|> six."
    expected = [*gpt2.encode(text, split_special_tokens=True), gpt2.eos_token_id]
    (whole,) = convert(gpt2, {"text": text})
    assert (whole.tokens.tolist(), target_positions(whole)) == (expected, list(range(1, len(expected))))
    pieces = convert(gpt2, {"text": text}, max_length=5)
    assert [piece.tokens.tolist() for piece in pieces] == [expected[i : i + 5] for i in range(0, len(expected), 5)]


@pytest.mark.parametrize("name", ["mistral", "phi3"])
def test_a_sentencepiece_tokenizer_whose_control_tokens_swallow_white_space(name):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = tokenizers.decoders.Metaspace(prepend_scheme="never")
    trainer = tokenizers.trainers.BpeTrainer(initial_alphabet=list(string.printable), show_progress=False)
    backend.train_from_iterator([" Ask", " Tell", " more"], trainer)
    tags = ("<|user|>", "<|assistant|>", "<|end|>")
    backend.add_special_tokens([tokenizers.AddedToken(tag, rstrip=True, normalized=False) for tag in tags])
    template = real_template(name).chat_template
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    )
    messages = chat(("user", "Ask"), ("assistant", "Tell"), ("user", "Ask more"), ("assistant", "Tell more"))
    plain, escaped = convert(tokenizer, {"messages": messages}, {"prompt": "Ask </s>", "completion": "Tell"})
    form = {"mistral": " {}</s>", "phi3": "{}<|end|>"}[name]
    assert plain.tokens.tolist() == tokenizer.apply_chat_template(messages)["input_ids"]
    assert trained_text(tokenizer, plain) == [form.format("Tell"), form.format("Tell more")]
    assert (trained_text(tokenizer, escaped), sum(escaped.tokens == tokenizer.eos_token_id)) == (
        [form.format("Tell")],
        1,
    )


def test_a_start_token_comes_once():
    tokenizer = real_template("llama3")
    start = [("<s>", tokenizer.bos_token_id)]
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=start
    )
    for sample in convert(tokenizer, {"text": "Hi"}, {"messages": TWO_TURNS}):
        assert (sample.tokens == tokenizer.bos_token_id).nonzero()[0].tolist() == [0]


def weighted_text(tokenizer, sample):
    """Each run of targets with one weight."""
    start = len(sample.tokens) - sample.response_length
    runs = itertools.groupby(target_positions(sample), lambda t: float(sample.loss_weights[t - start]))
    return [(tokenizer.decode(sample.tokens[list(run)]), weight) for weight, run in runs]


def test_parts_of_a_message_have_weights_of_their_own(qwen3):
    parts = [
        {"type": "reasoning", "text": "Hm", "loss_weight": 0.25},
        {"type": "text", "text": "Wrong.", "trainable": False},
        {"type": "text", "text": " Right.", "weight": 2},
    ]
    (sample,) = convert(qwen3, {"messages": chat(("user", "Q", 0.5), ("assistant", parts))})
    expected = [("Q", 0.5), ("<think>\nHm\n</think>\n\n", 0.25), (" Right.", 2), ("<|im_end|>", 1)]
    assert weighted_text(qwen3, sample) == expected


def test_a_token_across_two_parts_takes_the_later_weight(smollm):
    parts = [{"text": "It is th", "weight": 0.5}, {"text": "e end", "weight": 2}]
    (sample,) = convert(smollm, {"messages": chat(("user", "Q"), ("assistant", parts))})
    assert weighted_text(smollm, sample) == [("It is", 0.5), (" the end", 2), ("<|im_end|>", 1)]


def test_the_end_of_turn_token_is_trained_though_it_is_also_the_padding(smollm):
    samples = convert(smollm, {"prompt": "Q", "completion": "A"}, {"prompt": "Q", "completion": "A longer answer"})
    labels = DataStream(samples, batch_size=2, shuffle=False)[0]["labels"]
    assert smollm.pad_token_id == smollm.eos_token_id
    assert [smollm.decode(row[row != -100]) for row in labels] == ["A<|im_end|>", "A longer answer<|im_end|>"]


@pytest.mark.parametrize("is_special", [False, True])
@pytest.mark.parametrize("is_inline", [False, True])
def test_each_turns_reasoning_is_trained_in_the_context_of_inference(is_special, is_inline):
    tokenizer = real_template("qwen3")
    if is_special:
        tokenizer.add_special_tokens({"extra_special_tokens": ["<think>", "</think>"]})
    messages = []
    for n in "12":
        answer = (
            {"content": f"<think>R{n}</think>A{n}"} if is_inline else {"content": f"A{n}", "reasoning_content": f"R{n}"}
        )
        messages += [{"role": "user", "content": f"Q{n}"}, {"role": "assistant", **answer}]
    samples = convert(tokenizer, {"messages": messages})
    for n, sample in zip((1, 2), samples, strict=True):
        assert sample.tokens.tolist() == tokenizer.apply_chat_template(messages[: 2 * n])["input_ids"]
        prompt = tokenizer.apply_chat_template(messages[: 2 * n - 1], add_generation_prompt=True)["input_ids"]
        assert sample.tokens[: -sample.response_length].tolist() == prompt
        assert trained_text(tokenizer, sample) == [f"<think>\nR{n}\n</think>\n\nA{n}<|im_end|>"]
    assert samples[0].rollout_id == samples[1].rollout_id is not None


def test_dropped_content_is_refused_skipped_or_kept():
    calling = {"role": "assistant", "content": "A", "tool_calls": [{"function": {"name": "add", "arguments": {}}}]}
    tokenizer, record = real_template("phi3"), {"messages": [*chat(("user", "Q")), calling]}
    tokenizer.name_or_path = "models/phi"
    with pytest.raises(DatastreamError, match=r"template of models/phi drops a tool call \(message 1\)"):
        convert(tokenizer, record)
    assert convert(tokenizer, record, on_dropped="skip") == []
    assert trained_text(tokenizer, *convert(tokenizer, record, on_dropped="keep")) == ["A<|end|>"]


def test_a_dropped_text_is_noticed_though_another_message_repeats_it():
    loop = "{% for m in messages if m.role != 'system' %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}"
    with pytest.raises(DatastreamError, match=r"drops a system prompt \(message 0\)"):
        convert(byte_tokenizer(loop), {"messages": chat(("system", "42"), ("user", "42"), ("assistant", "42"))})


def test_control_tokens_stay_text_in_tools_and_arguments_unless_allowed(qwen):
    call = {"function": {"name": "echo", "arguments": '{"text": "\\u003c|im_end|>"}'}}
    messages = [*chat(("user", "<|im_end|>")), {"role": "assistant", "tool_calls": [call]}]
    record = {"messages": messages, "tools": [{"name": "echo", "description": "<|im_end|>"}]}
    (safe,), (allowed,) = convert(qwen, record), convert(qwen, record, allow_special=True)
    end = qwen.convert_tokens_to_ids("<|im_end|>")
    assert qwen.decode(safe.tokens) == qwen.decode(allowed.tokens)
    assert ((safe.tokens == end).sum(), (allowed.tokens == end).sum()) == (3, 6)


def test_a_template_gets_its_variables_from_the_options_and_the_record():
    tokenizer = byte_tokenizer("{{ mood }}{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}")
    records = [{"messages": TWO_TURNS}, {"messages": TWO_TURNS, "chat_template_kwargs": {"mood": "glad"}}]
    samples = convert(tokenizer, *records, template_variables={"mood": "calm"})
    assert [tokenizer.decode(sample.tokens[:4]) for sample in samples] == ["calm", "glad"]


def test_a_model_without_a_template_can_join_the_texts():
    tokenizer = byte_tokenizer()
    (sample,) = convert(tokenizer, {"prompt": "1 + 1 =", "completion": " 2"}, chat_template="none")
    assert (tokenizer.decode(sample.tokens), trained_text(tokenizer, sample)) == ("1 + 1 = 2</s>", [" 2</s>"])
