"""The served model as its protocols see it: it checks a job, and makes the engine's requests."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from hotloop.chat import jinja
from hotloop.chat.grammar import Constraint, shaped_start
from hotloop.chat.messages import Conversation, Rendered, prompt_for
from hotloop.chat.parser import NAME
from hotloop.chat.parser_config import ParserConfig, parser_config_after
from hotloop.chat.template import ChatTemplate
from hotloop.chat.tools import Tool
from hotloop.config import RequestLimits
from hotloop.core import checks
from hotloop.core.errors import HotloopError, InputError, brief
from hotloop.core.json_config import Folder
from hotloop.core.logging import warn
from hotloop.engine.request import InputProcessor, Request
from hotloop.frontend.sandbox import SandboxPool
from hotloop.sampling_params import ServedParams, checked_stops
from hotloop.server.protocols.body import SAMPLING_FIELDS, Body, GenerateRequest
from hotloop.server.protocols.errors import StatusError
from hotloop.structured_output.trial import try_out
from hotloop.weights.cache.fingerprint import with_template

_REMEMBERED_GRAMMARS = 4096
_PROBE_CHARS = 1 << 16  # room for the numbers that show which messages a template keeps


class Trial(NamedTuple):
    grammar: str
    prefix: str  # the text that it must be able to start with
    param: str  # the field that it came from


@dataclass(frozen=True)
class Prepared:
    requests: list[Request]
    style: ParserConfig
    untried: Trial | None  # which must pass `try_grammar` first


class ServedModel:
    def __init__(
        self,
        names: Sequence[str],
        folder: Folder,
        input_processor: InputProcessor,
        fingerprint: str,
        limits: RequestLimits,
        chat_template: Path | None = None,
        grammar_fault: str | None = None,
    ) -> None:
        """The name `*` lets clients call it anything."""
        self.names = [name.encode(errors="replace").decode() for name in names]
        self.input_processor, self.tokenizer, self.fingerprint, self.limits = (
            input_processor,
            input_processor.tokenizer,
            fingerprint,
            limits,
        )
        self._grammar_fault = grammar_fault
        self._renderers = SandboxPool("the chat template", limits.max_template_seconds)
        self._compilers = SandboxPool("the output format", limits.max_schema_seconds)
        self.template = ChatTemplate(folder, self.tokenizer, chat_template, self._render)
        if chat_template:
            self.fingerprint = with_template(fingerprint, self.template.source())
        self._tried: dict[bytes, None] = {}

    def close(self) -> None:
        self._renderers.close()
        self._compilers.close()

    def check_template(self) -> None:
        """Tells the operator now what clients would be told later. It also gets a helper going."""
        try:
            self.text_of(Conversation([{"role": "user", "content": "Hello"}]))
        except HotloopError as error:
            warn(f"chat requests may fail: {error}")

    def check_name(self, name: str) -> None:
        if name and name not in self.names and "*" not in self.names:
            remedy = f"ask for {self.names[0]!r}, or add the name, or '*', to --served-model-name"
            raise StatusError(404, f"the model {brief(name)} does not exist; {remedy}", "model_not_found", "model")

    def _render(self, source: str, context: Mapping[str, Any]) -> str:
        most = 2 * self.limits.max_prompt_chars + _PROBE_CHARS  # Marks can double a text before they are taken out.
        text = str(self._renderers.call(jinja.render, source, context, most, param="messages"))
        return self.text_of(text) if len(text) > most else text

    def text_of(self, given: Conversation | str) -> str:
        text = given if isinstance(given, str) else prompt_for(self.template, given).text
        if len(text) > (most := self.limits.max_prompt_chars):
            raise self.input_processor.too_long(f"more than {most} characters, the limit of --max-prompt-chars")
        return text

    def conversation_of(self, job: GenerateRequest) -> Conversation:
        assert isinstance(job.given, Conversation)
        for tool in job.given.tools:
            if not (0 < len(tool.name) <= 256 and NAME.fullmatch(tool.name)):
                raise InputError(f"a tool's name must be letters, digits or _-.:/, not {brief(tool.name)}", "tools")
        return replace(job.given, tools=()) if job.tool_choice.mode == "none" else job.given

    def prepare(self, job: GenerateRequest, body: Body) -> Prepared:
        """This can take a while, so it is for a thread."""
        params, style, tools = self._params(job, body), ParserConfig(), list[Tool]()
        prompts: list[dict[str, Any]]
        if isinstance(job.given, Conversation):
            conversation = self.conversation_of(job)
            tools, rendered = _callable(conversation.tools, job), prompt_for(self.template, conversation)
            prompts, special = [{"prompt": self.text_of(rendered.text)}], False
            style = self._style(conversation, job, rendered)
        else:
            if len(job.given) > (most := self.limits.max_prompts):
                raise InputError(f"prompt holds {len(job.given)} prompts, and the limit is {most}", "prompt")
            self._check_size(job, params, len(job.given))
            prompts = [
                {"prompt": self.text_of(p)} if isinstance(p, str) else {"prompt_token_ids": p} for p in job.given
            ]
            special = job.add_special_tokens
        requests = [
            self.input_processor.request(prompt, params, body.priority, body.cache_salt, special) for prompt in prompts
        ]
        self._check_size(job, params, len(requests), sum(len(request.tokens) for request in requests))

        if params.skip_special_tokens:
            requests[0].markers = style.hidden_markers(self.tokenizer)
        must_call = job.tool_choice.mode == "required"
        style = replace(style, guided=bool(job.shape or must_call or any(tool.strict for tool in tools)))
        requests[0].reasoning = style.reasoning(job.thinking_budget)
        if not style.guided:
            return Prepared(requests, style, None)
        if job.shape and not must_call and isinstance(job.given, Conversation) and job.given.continue_last:
            requests[0].grammar_prefix = shaped_start(job.given.last_text, style, job.shape)
        # Reasoning must leave half of the tokens for the answer. Unless one token ends it, the grammar has to count
        # characters, which can take four tokens each. Few different counts mean few different grammars.
        markers, half = style.markers(self.tokenizer), requests[0].max_tokens // 2
        close = None if style.thinking == "never" else markers.get(style.framing.close)
        thought = 1 << max(half.bit_length() - 3, 0) if close is None else None
        requests[0].thought_limit = None if close is None else (half, close)
        constraint = Constraint(style, job.shape, tools, must_call, thought)
        param = job.shape.param if job.shape and not must_call else "tools"
        return Prepared(requests, style, self._constrain(requests, constraint, markers, param))

    def _params(self, job: GenerateRequest, body: Body) -> ServedParams:
        stops = checked_stops(job.stop or None, self.limits.max_stops)
        body.stop_token_ids = list(dict.fromkeys(body.stop_token_ids or ()))
        return ServedParams(
            n=checks.integer("n", job.n, 1, self.limits.max_n),
            stop=[] if job.tool_choice.mode == "required" else stops,  # they could only cut a call short
            max_tokens=job.max_tokens,
            logprobs=job.logprobs,
            prompt_logprobs=job.prompt_logprobs,
            **{name: getattr(body, name) for name in SAMPLING_FIELDS},
        )

    def _check_size(self, job: GenerateRequest, params: ServedParams, prompts: int, tokens: int = 0) -> None:
        """Values that are each within their limits still multiply. The sizes are rough ones of Python's objects."""
        settings = len(params.logit_bias or ()) + len(params.stop_token_ids or ())
        texts = len(str(params.stop)) + len(str(job.shape))
        scores = 0 if job.prompt_logprobs is None else job.prompt_logprobs + 2
        size = prompts * (texts + params.n * (4096 + 64 * settings)) + 32 * params.n * tokens * (scores or job.echo / 8)
        if params.n * prompts > 1 and size > (most := self.limits.max_request_mb) * 2**20:
            fault = f"the choices of this request would need about {size / 2**20:.0f} MiB, and the limit is {most:g}"
            raise InputError(f"{fault}; split it into several", "n" if params.n > 1 else "prompt")

    def _style(self, conversation: Conversation, job: GenerateRequest, prompt: Rendered) -> ParserConfig:
        source = self.template.source(bool(conversation.tools))
        continued = conversation.last_text if conversation.continue_last else None
        # Where a template for tools is apart from the default one, the default says how the model reasons.
        style = parser_config_after(prompt.text, self.template.source() or source, self.tokenizer, continued)
        style = replace(style, shaped=job.shape is not None)
        if not conversation.tools:
            return style
        schemas = {tool.name: tool.schema for tool in conversation.tools}
        parallel = job.tool_choice.parallel and job.tool_choice.name is None
        return replace(style, format=prompt.format, names=frozenset(schemas), parallel=parallel, schemas=schemas)

    def _constrain(self, requests: list[Request], constraint: Constraint, markers: dict[str, int], param: str) -> Trial:
        if self._grammar_fault:
            raise InputError(self._grammar_fault, param)
        if (size := constraint.size()) > (most := self.limits.max_schema_chars):
            raise InputError(f"{param} holds schemas of {size} characters, and the limit is {most}", param)
        grammar, given = constraint.grammar(markers), requests[0].params.logit_bias or {}
        biases = {token: max(bias, -1e30) for token, bias in given.items()}
        for request in requests:  # Whatever the sampling settings, an answer must be able to go on, and to end.
            request.grammar, request.params.logit_bias = grammar, biases
            request.stop_tokens |= self.input_processor.defaults.end_tokens
        return Trial(constraint.grammar({}), requests[0].grammar_prefix, param)

    def has_tried(self, trial: Trial, tenant: bytes) -> bool:
        """This is remembered for each tenant, or the time saved would tell one what another has asked for."""
        return _digest(trial, tenant) in self._tried

    def try_grammar(self, grammar: str, prefix: str, param: str, tenant: bytes = b"") -> None:
        if not self.has_tried(trial := Trial(grammar, prefix, param), tenant):
            self._compilers.call(try_out, grammar, prefix, param=param)
            if len(self._tried) >= _REMEMBERED_GRAMMARS:
                self._tried.clear()
            self._tried[_digest(trial, tenant)] = None


def _digest(trial: Trial, tenant: bytes) -> bytes:
    return hashlib.sha256(ascii((trial, tenant)).encode()).digest()


def _callable(tools: Sequence[Tool], job: GenerateRequest) -> list[Tool]:
    name = job.tool_choice.name
    allowed = [tool for tool in tools if name in (None, tool.name)]
    if job.tool_choice.mode == "required" and not allowed:
        raise InputError(f"tool_choice asks for {brief(name) if name else 'a tool'}, but tools lacks it", "tool_choice")
    return allowed
