"""Models that give scripted answers in each tool format."""

import json
from contextlib import closing
from dataclasses import replace

import pytest

from hotloop.config import EngineOptions, RequestLimits
from hotloop.engine.engine import Engine
from hotloop.frontend.frontend import Frontend
from hotloop.loader.overrides import with_template
from hotloop.server.model import ServedModel
from hotloop.server.protocols.chat import ChatProtocol
from hotloop.structured_output.lark import literal

from support.formats import TEMPLATES, named, special_tokens, write_model
from support.tool_calls import gemma, harmony, xml
from support.tool_formats import GEMMA, HARMONY, QWEN_XML

OPTIONS = EngineOptions(kv_swap_gb=0, speculative="none")
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}, "s": {"type": "string"}}}
ARGUMENTS = {"n": 1, "s": "123"}
THOUGHTS = {
    QWEN_XML: "Hm.\n</think>\n\n",
    GEMMA: "<|channel>thought\nHm.\n<channel|>",
    HARMONY: harmony("#analysis:Hm.$^assistant"),
}
CALLS = {
    QWEN_XML: "Köln?\n\n" + xml(**ARGUMENTS),
    GEMMA: "Köln?" + gemma("{n:1,s:'123'}"),
    HARMONY: harmony("#commentary:Köln?$^assistant to=functions.f#commentary json:") + json.dumps(ARGUMENTS),
}


def scripted(request, format, text):
    """A grammar with one sentence makes the random model write it."""
    return replace(request, grammar="start: " + literal(text, special_tokens(format)))


class Family:
    def __init__(self, format, folder, engine, template=None):
        self.format, self.folder, self.engine = format, folder, engine
        frontend = Frontend.of(engine, RequestLimits())
        if template:
            frontend.folder = with_template(frontend.folder, str(template))
        self.model = ServedModel(["*"], frontend, "fp_0_q8")

    def answer(self, kind, body, text):
        """Returns the prompt, the plain answer and the events of a stream."""
        call = kind(self.model, body | {"stream": True, "temperature": 0})
        outputs = self.engine.stream(scripted(call.requests[0], self.format, text))
        events = [*call.opening(), *(event for output in outputs for event in call.take(0, output)), *call.closing()]
        return call.requests[0].text, call.response(), events

    def ask(self, _, **body):
        """As a server would, for chat."""
        call = ChatProtocol(self.model, body)
        for output in self.engine.stream(call.requests[0]):
            list(call.take(0, output))
        return call.response()

    def prompt(self, kind, body):
        return kind(self.model, body).requests[0].text


@pytest.fixture(scope="module", params=TEMPLATES, ids=named)
def family(request, tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("family"), request.param)
    with closing(Engine(str(folder), OPTIONS)) as engine:
        made = Family(request.param, folder, engine)
        with closing(made.model.frontend):
            yield made
