"""The XML tool format of Qwen3.5 and Qwen3-Coder, which Nemotron 3 and LFM3 use too."""

from hotloop.chat.answer import GrammarBuilder
from hotloop.chat.formats.base import more_calls
from hotloop.chat.formats.tags import TagFormat


class QwenXml(TagFormat):
    """Calls are `<tool_call><function=name><parameter=key>value</parameter></function></tool_call>`."""

    name = "Qwen XML"
    before_key, after_key, after_value = "<parameter=", (">",), "</parameter>"
    padding = separator = "\n"
    after_name, after_arguments, end_of_call = ">", "</function>", "</tool_call>"
    signature = "tools", "<tool_call>", "<function=", before_key
    markers, aliases = ("<tool_call>", end_of_call), ("<function=",)
    head, tail = "<tool_call>\n<function=", f"\n{end_of_call}"
    between = f"{tail}\n{head}"
    call = "{}>\n", after_arguments

    def listed_rule(self, builder: GrammarBuilder) -> str:
        """Also allows LFM3's blank line between calls, and Nemotron 3's line break after the last one.

        Otherwise that line break would commit the model to another call.
        """
        gap, head, tail = r"/\n\n?/", builder.literal(self.head), builder.literal(self.tail)
        return f"call {tail} {more_calls(f'{gap} {head} call {tail}', builder)} {gap}?"
