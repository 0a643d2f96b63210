"""The tool formats by name."""

from hotloop.chat.formats.registry import FORMATS

GEMMA, GENERIC, GRANITE, HARMONY = (FORMATS[name] for name in ("gemma", "generic", "granite", "harmony"))
HERMES, LLAMA, QWEN_XML = (FORMATS[name] for name in ("hermes", "llama", "qwen_xml"))
MISTRAL, MISTRAL_ARGS = FORMATS["mistral"], FORMATS["mistral_args"]
FUNCTOOLS, PHI, PYTHONIC = (FORMATS[name] for name in ("functools", "phi", "pythonic"))
DEEPSEEK_V3, DEEPSEEK_V31, KIMI = (FORMATS[name] for name in ("deepseek_v3", "deepseek_v31", "kimi_k2"))
GLM45, GLM47, LFM2 = (FORMATS[name] for name in ("glm45", "glm47", "lfm2"))
MUSE, NEMOTRON = FORMATS["muse_glimmer"], FORMATS["nemotron_json"]
