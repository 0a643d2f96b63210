"""A request's wish to think, or not to, reaches each template in that template's own terms."""

import pytest

from hotloop import InputError
from hotloop.chat.messages import Conversation, prompt_for
from hotloop.chat.parser import parser_config_after
from hotloop.chat.reasoning import THINK_AND_RESPONSE, THINK_BRACKETS, THINK_TAGS, THOUGHT_CHANNEL, THOUGHT_PROCESS
from hotloop.chat.switches import EFFORTS
from hotloop.core.json_config import Folder
from hotloop.tokenizer.tokenizer import Tokenizer

from support.formats import TEMPLATES, template_in
from support.templates import template, with_calls
from support.tool_formats import GEMMA

OFF, ON = {"enable_thinking": False}, {"enable_thinking": True}
QUESTION = {"role": "user", "content": "Go"}


def head(loaded, variables, effort=None):
    return prompt_for(loaded, Conversation([QUESTION], variables=variables, effort=effort)).text.split("<user>")[0]


@pytest.mark.parametrize(
    "thinks",
    [
        "thinking",
        "reasoning is not false",
        "not disable_reasoning",
        "thinking_mode != 'disabled'",
        "thinking_budget != 0",
        "reasoning_effort != 'none'",
        "reasoning_effort | default('no_think') != 'no_think'",
        "reasoning_effort not in ['low', 'minimal']",
    ],
)
def test_a_switch_works_under_any_name(tmp_path, thinks):
    loaded = template_in(tmp_path, template(f"{{{{ 'on' if {thinks} else 'off' }}}}"))
    assert [head(loaded, variables) for variables in (OFF, ON)] == ["off", "on"]


def test_a_variable_that_the_client_gave_keeps_its_value(tmp_path):
    loaded = template_in(tmp_path, template("{{ thinking }}"))
    assert head(loaded, OFF | {"thinking": True}) == "True" and head(loaded, {}) == ""


def test_a_flag_in_the_text_is_used_only_by_a_template_that_takes_it_out(tmp_path):
    source = "{{ 'off' if '/no_think' in messages[0].content else 'on' }}<user>{{ messages[0].content FILTER }}"
    loaded = template_in(tmp_path, source.replace("FILTER", "| replace('/no_think', '')"))
    assert [head(loaded, variables) for variables in (OFF, ON, {})] == ["off", "on", "on"]
    assert head(template_in(tmp_path, source.replace("FILTER", "")), OFF) == "on"


def only(name, *efforts):
    return f"{{% set e = {name} | default('{efforts[-1]}') %}}{{{{ e if e in {efforts} else raise_exception('no') }}}}"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (only("reasoning_effort", "low", "medium", "xhigh"), "low low medium xhigh xhigh xhigh"),
        (only("thinking_effort", "low", "high", "max"), "low low high high max max"),
        ("{{ reasoning_effort if reasoning_effort in ['low', 'high'] else '-' }}", "low low - high high high"),
        ("{{ 'max' if reasoning_effort == 'max' else '-' }}", "- - - - max max"),
        ("{{ reasoning_strength }}", " ".join(EFFORTS)),
    ],
)
def test_a_template_gets_the_nearest_effort_that_it_takes(tmp_path, source, expected):
    loaded = template_in(tmp_path, template(source))
    assert [head(loaded, ON | {"reasoning_effort": effort}) for effort in EFFORTS] == expected.split()
    assert [head(loaded, {}, effort) for effort in EFFORTS] == expected.split()


def test_an_effort_is_checked_only_while_thinking_is_on(tmp_path):
    levels = only("reasoning_effort", "low", "medium", "xhigh")
    loaded = template_in(tmp_path, template(f"{{% if enable_thinking is not false %}}{levels}{{% endif %}}"))
    assert [head(loaded, OFF, "high"), head(loaded, {}, "none"), head(loaded, ON)] == ["", "", "xhigh"]
    with pytest.raises(InputError, match="rejected"):
        head(loaded, {"reasoning_effort": "huge"})


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("[THINK][/THINK]", THINK_BRACKETS),
        ("<think></think><response></response>", THINK_AND_RESPONSE),
        ("Here is my thought process: and Here is my response:", THOUGHT_PROCESS),
        ("<think></think>", THINK_TAGS),
        (TEMPLATES[GEMMA], THOUGHT_CHANNEL),
    ],
    ids=range(5),
)
@pytest.mark.parametrize("parser", [None, "hermes"])
def test_the_markers_of_reasoning_are_the_templates_own(tmp_path, source, expected, parser):
    loaded = template_in(tmp_path, source + "<|channel>", tool_call_parser=parser)
    config = parser_config_after("Go", loaded, Tokenizer(Folder(tmp_path)))
    assert (config.reasoning_format, config.thinking) == (expected, "maybe")


def test_mistrals_earlier_reasoning_goes_before_its_text(tmp_path):
    loaded = template_in(tmp_path, with_calls("[TOOL_CALLS][ARGS]") + "{# [THINK][/THINK] #}")
    messages = [QUESTION, {"role": "assistant", "content": "Yes", "reasoning": "Hm."}, QUESTION]
    assert "<assistant>[THINK]Hm.[/THINK]Yes<user>" in prompt_for(loaded, Conversation(messages)).text
