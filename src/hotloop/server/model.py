"""The served model as the protocols see it: its names, fingerprint, front end and stored responses."""

import time
from collections.abc import Sequence

from hotloop.chat.messages import Conversation
from hotloop.core.errors import HotloopError, brief
from hotloop.core.logging import warn
from hotloop.frontend.frontend import Frontend
from hotloop.frontend.request import GenerateRequest
from hotloop.server.protocols.errors import Json, StatusError
from hotloop.server.stored_responses import ResponseStore


class ServedModel:
    """A model under the names that clients may call it. The name `*` lets them call it anything."""

    def __init__(self, names: Sequence[str], frontend: Frontend, fingerprint: str, max_stored_mb: float = 0) -> None:
        self.names = [name.encode(errors="replace").decode() for name in names]
        self.name, self.frontend, self.fingerprint = self.names[0], frontend, fingerprint
        self.tokenizer, self.limits, self.capacity = frontend.tokenizer, frontend.limits, frontend.inputs.capacity
        self.responses = ResponseStore(max_stored_mb)
        self.template = frontend.renderer.template

    def check_template(self) -> None:
        """Tells the operator now what clients would be told later. It also starts a sandbox process."""
        if not self.frontend.generates:
            _ = self.frontend.pooler
            return
        try:
            self.frontend.renderer.render(GenerateRequest(Conversation([{"role": "user", "content": "Hello"}])))
        except HotloopError as error:
            warn(f"chat requests may fail: {error}")

    def card(self, name: str, created: int) -> Json:
        """Returns an entry of `/v1/models`, which suits OpenAI's clients and Anthropic's at once."""
        openai = {"object": "model", "created": created, "owned_by": "hotloop", "root": self.name}
        date = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(created))
        anthropic = {"type": "model", "created_at": date, "display_name": name}
        return {"id": name, **openai, **anthropic, "max_model_len": self.capacity.context}

    def check_name(self, name: str) -> None:
        if name and name not in self.names and "*" not in self.names:
            remedy = f"ask for {self.name!r}, or add the name, or '*', to --served-model-name"
            raise StatusError(404, f"the model {brief(name)} does not exist; {remedy}", "model_not_found", "model")
