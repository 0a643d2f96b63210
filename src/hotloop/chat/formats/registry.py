"""Lists the tool formats, and detects which of them a chat template asks for."""

from collections.abc import Callable

from hotloop.chat.formats import (
    base,
    deepseek,
    gemma,
    glm,
    granite,
    harmony,
    hermes,
    kimi,
    lfm2,
    llama,
    mistral,
    muse,
    nemotron,
    phi,
    pythonic,
    qwen_xml,
)
from hotloop.core.errors import InputError, brief

GENERIC = hermes.Generic()
# The first format that detects a template is its format.
FORMATS = {
    "harmony": harmony.Harmony(),
    "muse_glimmer": muse.MuseGlimmer(),
    "gemma": gemma.Gemma(),
    "mistral_args": mistral.MistralArgs(),
    "mistral": mistral.Mistral(),
    "phi": phi.Phi(),
    "functools": phi.Functools(),
    "granite": granite.Granite(),
    "deepseek_v3": deepseek.DeepSeekV3(),
    "deepseek_v31": deepseek.DeepSeekV31(),
    "kimi_k2": kimi.KimiK2(),
    "glm45": glm.Glm45(),
    "glm47": glm.Glm47(),
    "lfm2": lfm2.Lfm2(),
    "nemotron_json": nemotron.Nemotron(),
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
    "granite_toolcall_parser": "qwen_xml",
    "qwen3_json": "hermes",
    "granite4": "hermes",
    "llama3_json": "llama",
    "llama4_json": "llama",
    "llama4_pythonic": "pythonic",
    "phi4_mini_json": "functools",
}


def detect_format(template: str, is_token: Callable[[str], bool] = lambda _: True) -> base.ToolFormat:
    """Returns the format that a template's source asks for. `is_token` tells the texts that are single tokens."""
    detected = (format for format in FORMATS.values() if format.detect(template))
    return next((format for format in detected if not format.needs_token or is_token(format.markers[0])), GENERIC)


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
