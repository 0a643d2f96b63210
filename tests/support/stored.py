"""Checks that a stored response serves its own API key, and no other."""

import secrets

from support.serving import RESPONSES, user


def check_stored_responses(server, key=None, other_key=None):
    def ask(headers=key, **fields):
        # A new salt gives the request no prefix by which a router could find the right replica.
        asked = {"max_output_tokens": 6, "temperature": 0, "regex": "[a-z]{4}", "cache_salt": secrets.token_hex()}
        return server.send(RESPONSES, asked | fields, headers)

    def said(reply):
        return reply.json["output"][0]["content"][0]["text"], reply.json["usage"]["input_tokens"]

    first = ask(input="One", instructions="Be brief.", stream=True).events[-1]["response"]
    history, path = [*user("One"), *first["output"], *user("Two")], f"{RESPONSES}/{first['id']}"
    assert first["store"] and server.send(path, headers=key).json == first
    assert server.send(f"{path}?stream=true", headers=key).json["error"]["param"] == "stream"
    assert server.send(f"{path}?stream=false", headers=key).json == first
    assert server.send(f"{RESPONSES}/{first['output'][0]['id']}", headers=key).status == 404
    expected = said(ask(input=history, store=False))
    reference = {"type": "item_reference", "id": first["output"][0]["id"]}
    for _ in range(3):
        second = ask(input="Two", previous_response_id=first["id"])
        assert said(second) == expected
        assert said(ask(input=[*user("One"), reference, *user("Two")])) == expected
    if other_key:
        for fields in {"input": "Two", "previous_response_id": first["id"]}, {"input": [reference]}:
            assert ask(other_key, **fields).json["error"]["code"] == "previous_response_not_found"
        assert [server.send(path, None, other_key, method).status for method in ("GET", "DELETE")] == [404, 404]
    assert server.send(path, None, key, "DELETE").json["deleted"] and server.send(path, headers=key).status == 404
    assert ask(input="Two", previous_response_id=first["id"]).status == 400
    third = ask(input="Three", previous_response_id=second.json["id"])
    assert said(third) == said(ask(input=[*history, *second.json["output"], *user("Three")]))
