"""What Codex and Claude Code really send reaches the prompt whole, through every chat template that llama.cpp ships."""

import json
import os
from pathlib import Path

import pytest

from hotloop import HotloopError, InputError
from hotloop.chat.messages import Conversation, prompt_for
from hotloop.chat.switches import EFFORTS
from hotloop.server.protocols.anthropic import MessagesProtocol
from hotloop.server.protocols.body import read_body
from hotloop.server.protocols.responses import ResponsesProtocol

from support.agents import recorded_requests
from support.formats import template_in
from support.prompts import BOOK, missing_from

PROTOCOLS = {"codex": ResponsesProtocol, "claude": MessagesProtocol}


def published_templates(folder):
    """Yields the name of each template, the loaded template, and whether it is for chat."""
    if "LLAMA_CPP" not in os.environ:
        pytest.skip("LLAMA_CPP does not name llama.cpp's source tree")
    (folder / "tokenizer_config.json").write_text('{"bos_token": "<s>", "eos_token": "</s>"}')
    for path in sorted(Path(os.environ["LLAMA_CPP"], "models/templates").glob("*.jinja")):
        source = path.read_text()
        # The others turn one text into speech with llama.cpp's own functions, or translate between two given languages.
        yield path.stem, template_in(folder, source), not ("tts_norm" in source or "source_lang_code" in source)


def faults(folder, conversations):
    found, checked = {}, 0
    for name, template, is_for_chat in published_templates(folder):
        if not is_for_chat:
            with pytest.raises(HotloopError):
                prompt_for(template, conversations[-1])
            continue
        checked += 1
        for conversation in conversations:
            try:
                missing = missing_from(prompt_for(template, conversation).text, conversation)
            except InputError as error:
                missing = [str(error)]
            found |= {name: missing[:3]} if missing else {}
    assert checked > 50
    return found


@pytest.mark.long
@pytest.mark.parametrize("agent", PROTOCOLS)
def test_every_published_template_takes_an_agents_history(tmp_path, agent):
    protocol, bodies = PROTOCOLS[agent], recorded_requests(agent, tmp_path)
    conversations = [protocol.read(read_body(body, protocol.body_type)).conversation for body in bodies]
    assert sum(message["role"] == "tool" for message in conversations[-1].messages) == 4
    assert faults(tmp_path, conversations) == {}


@pytest.mark.long
def test_every_published_template_takes_an_interrupted_turn_and_a_nested_schema(tmp_path):
    call = {"id": "1", "function": {"name": "book", "arguments": json.dumps({"guest": {"surname": "Okafor"}})}}
    messages = [{"role": "assistant", "content": "Welcome."}, {"role": "user", "content": "A room, please."}]
    messages += [{"role": "assistant", "content": "One moment."}, {"role": "assistant", "tool_calls": [call]}]
    messages += [{"role": "tool", "tool_call_id": "1", "content": "Booked."}, {"role": "user", "content": "Stop!"}]
    conversations = [Conversation(messages, [BOOK], {"reasoning_effort": effort}) for effort in ("none", *EFFORTS)]
    assert faults(tmp_path, conversations) == {}
