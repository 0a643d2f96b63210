"""Lists the tool formats, and detects which of them a chat template asks for."""

from hotloop.chat.formats import base, gemma, granite, harmony, hermes, llama, mistral, phi, pythonic, qwen_xml
from hotloop.core.errors import InputError, brief

GENERIC = hermes.Generic()
# The first format that detects a template is its format.
FORMATS = {
    "harmony": harmony.Harmony(),
    "gemma": gemma.Gemma(),
    "mistral_args": mistral.MistralArgs(),
    "mistral": mistral.Mistral(),
    "phi": phi.Phi(),
    "functools": phi.Functools(),
    "granite": granite.Granite(),
    "qwen_xml": qwen_xml.QwenXml(),
    "hermes": hermes.Hermes(),
    "pythonic": pythonic.Pythonic(),
    "llama": llama.Llama(),
    "generic": GENERIC,
}
# vLLM's names for the formats above, where they differ.
_VLLM_NAMES = {
    "openai": "harmony",
    "gemma4": "gemma",
    "qwen3_coder": "qwen_xml",
    "qwen3_xml": "qwen_xml",
    "qwen3_json": "hermes",
    "granite4": "hermes",
    "llama3_json": "llama",
    "llama4_json": "llama",
    "llama4_pythonic": "pythonic",
    "phi4_mini_json": "functools",
}


def detect_format(template: str) -> base.ToolFormat:
    return next((format for format in FORMATS.values() if format.detect(template)), GENERIC)


def named_format(name: str, template: str = "") -> base.ToolFormat:
    """Returns the format that `tool_call_parser` names. Where a name covers two, the template's source decides."""
    if name == "mistral" and "[ARGS]" in template:
        name = "mistral_args"
    if name == "phi4_mini_json" and FORMATS["phi"].detect(template):
        name = "phi"
    if not (format := FORMATS.get(_VLLM_NAMES.get(name, name))):
        choices = ", ".join(sorted([*FORMATS, *_VLLM_NAMES]))
        raise InputError(f"tool_call_parser must be one of {choices}, not {brief(name)}", "tool_call_parser")
    return format
