"""Lists the tool formats, and detects which of them a chat template asks for."""

from hotloop.chat.formats import base, gemma, granite, harmony, hermes, llama, mistral, qwen_xml

GENERIC = hermes.Generic()
# The first format that detects a template is its format.
FORMATS = {
    "harmony": harmony.Harmony(),
    "gemma": gemma.Gemma(),
    "mistral_args": mistral.MistralArgs(),
    "mistral": mistral.Mistral(),
    "granite": granite.Granite(),
    "qwen_xml": qwen_xml.QwenXml(),
    "hermes": hermes.Hermes(),
    "llama": llama.Llama(),
    "generic": GENERIC,
}


def detect_format(template: str) -> base.ToolFormat:
    return next((format for format in FORMATS.values() if format.detect(template)), GENERIC)
