"""The routes that generate."""

from typing import Any

from hotloop.server.protocols.anthropic import MessagesProtocol
from hotloop.server.protocols.base import Protocol
from hotloop.server.protocols.chat import ChatProtocol
from hotloop.server.protocols.completions import CompletionsProtocol
from hotloop.server.protocols.responses import ResponsesProtocol

PROTOCOLS: dict[str, type[Protocol[Any]]] = {
    "/v1/chat/completions": ChatProtocol,
    "/v1/completions": CompletionsProtocol,
    "/v1/responses": ResponsesProtocol,
    "/v1/messages": MessagesProtocol,
}
