"""Writes tool calls as each family of models does."""


def xml(**values):
    tags = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function=f>\n{tags}</function>\n</tool_call>"


def gemma(arguments):
    return "<|tool_call>call:f" + arguments.replace("'", '<|"|>') + "<tool_call|>"


def harmony(text):
    """With a character for each marker."""
    for short, marker in zip("^#%:$", ["start", "channel", "constrain", "message", "end"], strict=True):
        text = text.replace(short, f"<|{marker}|>")
    return text


def glm(text):
    """With `[key:value]` for each argument of the tool `f`."""
    for short, tags in ("[", "<arg_key>"), (":", "</arg_key><arg_value>"), ("]", "</arg_value>"):
        text = text.replace(short, tags)
    return f"<tool_call>f{text}</tool_call>"


def atem(*names, **values):
    """Muse Glimmer's block of calls, all with the same arguments."""
    tags = "".join(f'<atem:parameter name="{key}">{value}</atem:parameter>\n' for key, value in values.items())
    calls = "".join(f'<atem:invoke name="{name}">\n{tags}</atem:invoke>\n' for name in names)
    return f"<atem:function_calls>\n{calls}</atem:function_calls>"


def muse(text):
    """With `#` for the end of a header, and `$` for the end of a message and the start of the next."""
    return text.replace("#", "<|message|>").replace("$", "<|eom|><|start|>assistant")


def section(format, text):
    """With `«`, `(`, `|`, `)` and `»` for the five markers of DeepSeek or Kimi."""
    return text.translate(dict(zip(map(ord, "«(|)»"), format.markers, strict=True)))
