"""The Responses API keeps recent answers, within a bound."""

import openai
import pytest

from hotloop.server.stored_responses import ResponseStore, StoredResponse

from support.stored import check_stored_responses


def test_a_conversation_goes_on_from_a_stored_response(tiny_server):
    check_stored_responses(tiny_server)


def test_openais_sdk_goes_on_after_a_tool_call(tiny_server):
    schema = {"type": "object", "properties": {"n": {"const": 1}}, "required": ["n"]}
    asked = {"model": "tiny", "tools": [{"type": "function", "name": "f", "parameters": schema}], "temperature": 0}
    with openai.OpenAI(base_url=f"{tiny_server.url}/v1", api_key="none", max_retries=0) as client:
        first = client.responses.create(input="Go", tool_choice={"type": "function", "name": "f"}, **asked)
        assert client.responses.retrieve(first.id) == first
        result = {"type": "function_call_output", "call_id": first.output[0].call_id, "output": "rain"}
        asked["max_output_tokens"] = 1
        second = client.responses.create(input=[result], previous_response_id=first.id, store=False, **asked)
        whole = client.responses.create(input=[{"role": "user", "content": "Go"}, *first.output, result], **asked)
        assert second.previous_response_id == first.id and second.usage.input_tokens == whole.usage.input_tokens
        with pytest.raises(openai.NotFoundError):
            client.responses.retrieve(second.id)
        client.responses.delete(first.id)
        with pytest.raises(openai.BadRequestError, match="send the whole conversation"):
            client.responses.create(input=[result], previous_response_id=first.id, **asked)


def test_each_tenant_loses_only_its_own_least_recently_used_responses():
    store = ResponseStore(max_mb=1)

    def add(tenant, id, size=300_000):
        store.add(tenant, StoredResponse(id, [f"msg_{id}"], bytes(size), b"{}"))

    def held(tenant):
        return "".join(id for id in "abcde" if store.find(tenant, f"msg_{id}"))

    for id in "abc":
        add(b"one", id)
    add(b"two", "a")
    store.find(b"one", "a")
    add(b"one", "d")
    assert (held(b"one"), held(b"two")) == ("acd", "a")
    add(b"one", "e", 2 << 20)
    assert (held(b"one"), held(b"two")) == ("e", "a")
