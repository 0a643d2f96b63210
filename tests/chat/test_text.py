import json
import random

import pytest

from hotloop import HotloopError, InputError
from hotloop.chat.template import plain_messages
from hotloop.core.json_config import Folder
from hotloop.tokenizer.detokenizer import Detokenizer, StopFilter
from hotloop.tokenizer.tokenizer import Tokenizer

from support.formats import template_in

USER = [{"role": "user", "content": "hi"}]


@pytest.mark.parametrize("folder", ["real_folder", "tiny"])
def test_streaming_from_any_cut_gives_the_whole_text(request, folder):
    tokenizer, text = Tokenizer(Folder(request.getfixturevalue(folder))), "so 🦩🦩 Köln  日本語 is é, a\nb"
    tokens = tokenizer.encode(text)
    for cut in range(1, len(tokens)):
        detokenizer = Detokenizer(tokenizer, tokens[:cut], skip_special_tokens=True)
        pieces = [detokenizer.push(token) for token in tokens[cut:]]
        assert not detokenizer.flush()
        whole = max((tokenizer.decode(tokens[:n]).rstrip("\ufffd") for n in range(cut + 1)), key=len)
        assert whole + "".join(pieces) == text


def test_a_special_token_does_not_swallow_the_next_space(tiny):
    tokenizer = Tokenizer(Folder(tiny))
    detokenizer = Detokenizer(tokenizer, tokenizer.encode("a"), skip_special_tokens=True)
    assert "".join(detokenizer.push(token) for token in [1, 1, *tokenizer.encode("b")]) == " b"
    assert tokenizer.piece(tokenizer.token_id("▁")) == " "


def test_a_prompts_own_replacement_character_stays_out_of_the_answer(real_folder):
    tokenizer = Tokenizer(Folder(real_folder))
    detokenizer = Detokenizer(tokenizer, tokenizer.encode("caf\ufffd"), skip_special_tokens=True, from_text=True)
    assert "".join(map(detokenizer.push, tokenizer.encode(" au 🦩"))) + detokenizer.flush() == " au 🦩"


def test_tokens_listed_only_in_the_tokenizer_config(tiny, tmp_path):
    (tmp_path / "tokenizer.json").symlink_to(tiny / "tokenizer.json")
    added = {
        "348": {"content": "<b>", "normalized": False},
        "347": {"content": "<a>", "special": True},
        "1": {"content": "<s>", "special": True},
    }
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": added}))
    tokenizer = Tokenizer(Folder(tmp_path))
    assert [tokenizer.token_id(token) for token in ("<s>", "<a>", "<b>")] == [1, 347, 348]
    assert tokenizer.encode("<a><s>") == [347, 1] and tokenizer.decode([347]) == ""


def test_stops_do_not_depend_on_where_the_text_is_cut():
    dice = random.Random(0)
    for _ in range(3000):
        stops = ["".join(dice.choices("abc", k=dice.randint(2, 5))) for _ in range(dice.randint(1, 3))]
        pieces = ["".join(dice.choices("abc", k=dice.randint(0, 4))) for _ in range(6)]
        text, stop_filter, sent = "".join(pieces), StopFilter(stops, include_stop=False), ""
        for piece in pieces:
            sent += "" if stop_filter.found else stop_filter.push(piece)
        matches = [(text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text]
        assert sent + stop_filter.held == (text[: min(matches)[1]] if matches else text)
        assert any(stop.startswith(stop_filter.held) for stop in stops)


def template(folder, source, **config):
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": source, **config}))
    return template_in(folder)


def test_templates_are_found_wherever_transformers_saves_them(tmp_path):
    named = [{"name": "default", "template": "{{ bos_token }}plain"}, {"name": "tool_use", "template": "tools"}]
    found = template(tmp_path, named, bos_token={"content": "<s>"})
    assert (found.render(USER), found.render(USER, tools=[{}])) == ("<s>plain", "tools")
    source = (
        "\ufeff{% for m in messages %}\r\n  {% generation %}{{ m.content }}{% endgeneration %}{% break %}{% endfor %}"
    )
    (tmp_path / "chat_template.jinja").write_bytes(source.encode())
    assert template_in(tmp_path).render(USER * 2) == "hi"


def test_null_content_and_arguments_as_json_text(tmp_path):
    call = {"function": {"name": "weather", "arguments": '{"city": "K\\u00f6ln <3"}'}}
    source = "{{ messages[0].content + '|' }}{{ messages[0].tool_calls[0].function.arguments | tojson }}"
    message = {"role": "assistant", "content": None, "tool_calls": [call]}
    assert template(tmp_path, source).render(plain_messages([message])) == '|{"city": "Köln <3"}'


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        ("{% if %}", "template in .* is invalid"),
    ],
)
def test_a_failing_template_gives_one_line(tmp_path, source, message):
    with pytest.raises(HotloopError, match=message):
        template(tmp_path, source).render(USER)


@pytest.mark.parametrize(
    "messages",
    [
        [],
        "hi",
        ["hi"],
        [{"content": "hi"}],
        [{"role": "user", "contents": "hi"}],
        [{"role": "user", "content": [{"type": "image"}]}],
    ],
    ids=str,
)
def test_bad_messages(messages):
    with pytest.raises(InputError, match="message"):
        plain_messages(messages)
