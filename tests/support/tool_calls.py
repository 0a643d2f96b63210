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
