"""Stands in for what a text model cannot read, such as a screenshot, so that it never ends an agent's conversation."""

from collections.abc import Mapping, Sequence
from typing import Any

from hotloop.core.errors import InputError

# The types of content parts that hold no text, in all the APIs, each with the words for what it does hold.
KINDS = {
    **dict.fromkeys(["image", "image_url", "input_image", "computer_screenshot", "image_pil"], "an image"),
    **dict.fromkeys(["audio", "audio_url", "input_audio"], "a recording"),
    **dict.fromkeys(["video", "video_url", "input_video"], "a video"),
    **dict.fromkeys(["file", "input_file", "document", "container_upload"], "a file"),
    "encrypted_content": "encrypted text",
}


class Placeholder(str):
    """The text that a model reads in place of a content part."""

    what: str

    @classmethod
    def of(cls, kind: str, name: str | None = None) -> "Placeholder":
        named = f" ({name[:200]})" if name else ""
        made = cls(f"[Left out: {KINDS[kind]}{named}, which this model cannot read.]")
        made.what = KINDS[kind]
        return made


def with_placeholders(messages: Any) -> Any:
    """Returns a Python caller's messages with a placeholder for each such part. It passes on anything malformed."""

    def part_text(part: Any) -> Any:
        kind = part.get("type") if isinstance(part, Mapping) else None
        return Placeholder.of(kind) if isinstance(kind, str) and kind in KINDS else part

    def converted(message: Any) -> Any:
        has_parts = isinstance(message, Mapping) and isinstance(message.get("content"), list | tuple)
        return {**message, "content": [*map(part_text, message["content"])]} if has_parts else message

    return [*map(converted, messages)] if isinstance(messages, list | tuple) else messages


def check_question(messages: Sequence[Mapping[str, Any]], param: str = "messages") -> None:
    """Refuses a placeholder in the message that the user has just written, whose answer would be a guess.

    A message right after a tool's result does not count, since agents pass on a tool's pictures in that way.
    """
    spoken = [message for message in messages if message["role"] not in ("system", "developer")]
    if spoken and spoken[-1]["role"] == "user" and not any(own["role"] == "tool" for own in spoken[-2:-1]):
        for part in parts if isinstance(parts := spoken[-1].get("content"), list) else ():
            if isinstance(part, Placeholder):
                problem = f"the last message holds {part.what}, but only text is supported"
                raise InputError(f"{problem}; leave that part out", param)
