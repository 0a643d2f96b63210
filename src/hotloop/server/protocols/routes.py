"""The routes that take a JSON body, each with the code that reads it."""

from collections.abc import Callable
from typing import Any

from hotloop.server.model import ServedModel
from hotloop.server.protocols import tokens
from hotloop.server.protocols.anthropic import MessagesBody, MessagesProtocol
from hotloop.server.protocols.base import Protocol
from hotloop.server.protocols.chat import ChatProtocol
from hotloop.server.protocols.completions import CompletionsProtocol
from hotloop.server.protocols.errors import Json
from hotloop.server.protocols.responses import ResponsesProtocol

PROTOCOLS: dict[str, type[Protocol[Any]]] = {
    "/v1/chat/completions": ChatProtocol,
    "/v1/completions": CompletionsProtocol,
    "/v1/responses": ResponsesProtocol,
    "/v1/messages": MessagesProtocol,
}
TOKENIZER_ROUTES: dict[str, tuple[type, Callable[[ServedModel, object], Json]]] = {
    "/v1/messages/count_tokens": (MessagesBody, tokens.count_tokens),
    "/tokenize": (tokens.TokenizeBody, tokens.tokenize),
    "/detokenize": (tokens.DetokenizeBody, tokens.detokenize),
}
BODY_TYPES = {path: protocol.body_type for path, protocol in PROTOCOLS.items()}
BODY_TYPES |= {path: body_type for path, (body_type, _) in TOKENIZER_ROUTES.items()}


def protocol_at(path: str) -> type[Protocol[Any]]:
    """Returns the protocol whose route is this path or lies above it. Any other path is treated as OpenAI's."""
    return next((own for route, own in PROTOCOLS.items() if f"{path}/".startswith(f"{route}/")), ChatProtocol)
