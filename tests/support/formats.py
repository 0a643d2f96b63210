"""Short templates with the habits of Qwen3.5's, Gemma 4's and gpt-oss's, and tiny models with their special tokens."""

import json

from hotloop.chat.template import ChatTemplate
from hotloop.core.json_config import Folder
from hotloop.tokenizer.tokenizer import Tokenizer

from support.checkpoints import VOCABULARY, _tokenizer, write_checkpoint
from support.tool_formats import GEMMA, HARMONY, QWEN_XML

SIZE = VOCABULARY + 8
TEMPLATES = {
    QWEN_XML: (
        "{{ tools | tojson }}{% for m in messages %}[{{ m.role }}]"
        "{% if m.role == 'assistant' %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}{{ m.content }}"
        "{% for c in m.tool_calls %}{{ '\n' if not loop.first else '\n\n' if m.content }}<tool_call>\n"
        "<function={{ c.function.name }}>\n{% for k, v in c.function.arguments | items %}<parameter={{ k }}>\n"
        "{{ v if v is string else v | tojson }}\n</parameter>\n{% endfor %}</function>\n</tool_call>{% endfor %}"
        "{% endfor %}{% if add_generation_prompt %}[assistant]"
        "{{ '<think>\n' + ('\n</think>\n\n' if enable_thinking is false else '') }}{% endif %}"
    ),
    GEMMA: (
        "{% macro spell(v) %}{% if v is string %}<|\"|>{{ v }}<|\"|>{% elif v is mapping %}{{ '{' }}"
        "{% for k, inner in v | dictsort %}{{ k }}:{{ spell(inner) }}{{ ',' if not loop.last }}{% endfor %}}"
        "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
        "{{ tools | tojson }}{% for m in messages %}[{{ m.role }}]"
        "{% if m.reasoning and m.tool_calls %}<|channel>thought\n{{ m.reasoning }}\n<channel|>{% endif %}"
        "{% for c in m.tool_calls %}<|tool_call>call:{{ c.function.name }}{{ spell(c.function.arguments) }}<tool_call|>"
        "{% endfor %}{% for r in m.tool_responses %}<|tool_response>{{ r.name }}={{ r.response }}{% endfor %}"
        "{{ m.content }}{{ '<turn|>' if m.content }}{% endfor %}"
        "{% if add_generation_prompt and not messages[-1].tool_calls %}[assistant]"
        "{{ '<|channel>thought\n<channel|>' if enable_thinking is false }}{% endif %}"
    ),
    HARMONY: (
        "{{ reasoning_effort }}{{ tools | tojson }}{% for m in messages %}"
        "{% if m.tool_calls %}{{ raise_exception('both') if m.content and m.thinking }}"
        "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
        "<|start|>assistant to=functions.{{ m.tool_calls[0].function.name }}<|channel|>commentary json<|message|>"
        "{{ m.tool_calls[0].function.arguments | tojson }}<|call|>"
        "{% else %}<|start|>{{ loop.previtem.tool_calls[0].function.name if m.role == 'tool' else m.role }}"
        "{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}<|end|>{% endif %}"
        "{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}"
    ),
}


def special_tokens(format):
    texts = dict.fromkeys([*format.markers, *format.reasoning_format.markers, *format.reasoning_format.stops])
    return {text: token for token, text in enumerate(texts, VOCABULARY)}


def write_model(folder, format, source=None, **changes):
    write_checkpoint(folder, **{"vocab_size": SIZE, "max_position_embeddings": 4096} | changes)
    document = (folder / "tokenizer.json").read_text()
    if "▁" in format.markers[0]:  # DeepSeek's tokenizer does not take this character for a space.
        document = document.replace(json.dumps("▁")[1:-1], json.dumps("␣")[1:-1])
    tokenizer = json.loads(document)
    for text, token in special_tokens(format).items():
        tokenizer["added_tokens"].append(tokenizer["added_tokens"][0] | {"id": token, "content": text})
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "chat_template.jinja").write_text(source or TEMPLATES[format])
    return folder


def template_in(folder, source=None, **options):
    """Loads a folder's chat template, or writes this one there first. It gets the tiny tokenizer if it has none."""
    if source is not None:
        (folder / "chat_template.jinja").write_text(source)
    if not (folder / "tokenizer.json").exists():
        (folder / "tokenizer.json").write_text(json.dumps(_tokenizer()))
    return ChatTemplate(Folder(folder), Tokenizer(Folder(folder)), **options)


def named(format):
    return getattr(format, "name", "")
