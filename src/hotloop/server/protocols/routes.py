"""The routes that generate."""

from typing import Any

from hotloop.server.protocols.anthropic import MessagesCall
from hotloop.server.protocols.base import Call
from hotloop.server.protocols.chat import ChatCall
from hotloop.server.protocols.completions import CompletionCall
from hotloop.server.protocols.responses import ResponsesCall

CALLS: dict[str, type[Call[Any]]] = {
    "/v1/chat/completions": ChatCall,
    "/v1/completions": CompletionCall,
    "/v1/responses": ResponsesCall,
    "/v1/messages": MessagesCall,
}
