"""The routes that need only the tokenizer and the chat template: vLLM's, and Anthropic's `count_tokens`."""

from hotloop.core import checks
from hotloop.core.errors import InputError
from hotloop.frontend.request import GenerateRequest
from hotloop.server.model import ServedModel
from hotloop.server.protocols.anthropic import MessagesBody, MessagesProtocol
from hotloop.server.protocols.body import Body, read_body
from hotloop.server.protocols.chat import ChatBody, ChatMessage, ChatProtocol
from hotloop.server.protocols.errors import Json


class TokenizeBody(ChatBody, kw_only=True):
    """The body of `/tokenize`, which holds a prompt or a conversation."""

    messages: list[ChatMessage] = []
    prompt: str | None = None
    content: str | None = None  # This is llama-server's prompt, which gets no special tokens by default.
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeBody(Body, kw_only=True):
    """The body of `/detokenize`."""

    tokens: list[int]
    skip_special_tokens: bool = False


def _chat_tokens(model: ServedModel, request: GenerateRequest, special: bool = False) -> list[int]:
    return model.tokenizer.encode(model.frontend.renderer.render(request)[0], special)


def tokenize(model: ServedModel, given: object) -> Json:
    body = read_body(given, TokenizeBody)
    model.check_name(body.model)
    if sum(own is not None for own in (body.prompt, body.content, body.messages or None)) > 1:
        raise InputError("give only one of prompt, content and messages to tokenize", "prompt")
    model.frontend.check_length(len(body.prompt or body.content or ""))
    if body.prompt is not None:
        tokens = model.tokenizer.encode(body.prompt, body.add_special_tokens is not False)
    elif body.content is not None:
        tokens = model.tokenizer.encode(body.content, bool(body.add_special_tokens))
    elif body.messages:
        tokens = _chat_tokens(model, ChatProtocol.read(body), bool(body.add_special_tokens))
    else:
        raise InputError("give a prompt or messages to tokenize", "prompt")
    texts = [model.tokenizer.piece(token) for token in tokens] if body.return_token_strs else None
    return {"count": len(tokens), "max_model_len": model.capacity.context, "tokens": tokens, "token_strs": texts}


def detokenize(model: ServedModel, given: object) -> Json:
    body = read_body(given, DetokenizeBody)
    model.check_name(body.model)
    if len(body.tokens) > (limit := model.limits.max_prompt_chars // 4):
        raise InputError(f"tokens holds {len(body.tokens)} ids, and the limit is {limit}", "tokens")
    tokens = checks.token_ids("tokens", body.tokens, model.capacity.vocabulary)
    return {"prompt": model.tokenizer.decode(tokens, body.skip_special_tokens)}


def count_tokens(model: ServedModel, given: object) -> Json:
    body = read_body(given, MessagesBody)
    model.check_name(body.model)
    return {"input_tokens": len(_chat_tokens(model, MessagesProtocol.read(body)))}


def tokenizer_info(model: ServedModel) -> Json:
    special = dict.fromkeys(["bos_token", "eos_token", "pad_token"]) | model.template.special_tokens
    return special | {"chat_template": model.template.source() or None, "model_max_length": model.capacity.context}
