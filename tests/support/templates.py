"""Chat templates in the style of each family."""

from support.tool_formats import (
    DEEPSEEK_V3,
    DEEPSEEK_V31,
    FUNCTOOLS,
    GENERIC,
    GRANITE,
    HERMES,
    KIMI,
    LLAMA,
    MISTRAL,
    MISTRAL_ARGS,
    NEMOTRON,
    PHI,
)


def template(before="", each=""):
    return before + "{% for m in messages %}<{{ m.role }}>" + each + "{{ m.content }}{% endfor %}"


def with_calls(written):
    return template(
        "{{ tools | tojson }}", "{% for c in m.tool_calls %}" + written + "{{ c.function.name }}" + "{% endfor %}"
    )


ARGUMENTS = "{{ c.function.arguments | tojson }}"
ONE_CALL = "{{ raise_exception('one') if not loop.first }}"
SHORT_ID = "{{ c.id if c.id | length == 9 else raise_exception('nine') }}"
DEEPSEEK_CALL = DEEPSEEK_V31.head + "{{ c.type + c.function.name + c.function.arguments }}"  # which must be text
FAMILIES = [
    (HERMES, with_calls('<tool_call>"arguments"' + ARGUMENTS)),
    (LLAMA, with_calls('<|start_header_id|>"parameters"' + ONE_CALL + ARGUMENTS)),
    (MISTRAL, with_calls("[TOOL_CALLS]" + SHORT_ID + ARGUMENTS)),
    (MISTRAL_ARGS, with_calls("[TOOL_CALLS]" + SHORT_ID + "[ARGS]" + ARGUMENTS)),
    (GRANITE, template("Use <|tool_call|>: {{ tools | tojson }}")),
    (PHI, template(each="{{ '<|tool|>' + m.tools + '<|/tool|>' if m.tools }}")),
    (FUNCTOOLS, template("Answer with functools[...]: {{ functions + datetime }}")),
    (NEMOTRON, with_calls("<TOOLCALL>" + ARGUMENTS)),
    (KIMI, with_calls("<|tool_calls_section_begin|><|tool_call_begin|>{{ c.id }}" + ARGUMENTS)),
    (DEEPSEEK_V3, with_calls(DEEPSEEK_V3.head + "```json" + ARGUMENTS)),
    (DEEPSEEK_V31, template("{# is_last_user #}", "{% for c in m.tool_calls %}" + DEEPSEEK_CALL + "{% endfor %}")),
    (GENERIC, template()),
    (GENERIC, with_calls("<tool_call><function={{ c.function.name }}>")),
]
