"""The tool formats by name."""

from hotloop.chat.formats.registry import FORMATS

GEMMA, GENERIC, GRANITE, HARMONY = (FORMATS[name] for name in ("gemma", "generic", "granite", "harmony"))
HERMES, LLAMA, QWEN_XML = (FORMATS[name] for name in ("hermes", "llama", "qwen_xml"))
MISTRAL, MISTRAL_ARGS = FORMATS["mistral"], FORMATS["mistral_args"]
FUNCTOOLS, PHI, PYTHONIC = (FORMATS[name] for name in ("functools", "phi", "pythonic"))
