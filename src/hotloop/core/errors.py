"""Defines the errors that a user can cause. Each message is one line that names the cause and any remedy."""


class HotloopError(Exception):
    """The base of every error that hotloop raises on purpose."""


class InputError(HotloopError, ValueError):
    """An option, prompt or sampling value is invalid. `param` names the field."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class ContextError(InputError):
    """A prompt is too long."""

    code = "context_length_exceeded"

    def __init__(self, message: str, param: str | None = None, counts: tuple[int, int] | None = None) -> None:
        super().__init__(message, param)
        self.counts = counts  # the prompt's tokens and the context's, if the prompt was tokenised


class RejectionError(InputError):
    """A chat template refuses a conversation."""


class CheckpointError(HotloopError):
    """A model's files are missing, damaged, inconsistent or unsupported."""


class DeviceError(HotloopError):
    """A device is absent, out of memory, or was asked for something that it cannot do."""


class CompileError(HotloopError):
    """A kernel could not be compiled, or a stored one could not be read."""


class KernelError(DeviceError):
    """A kernel reported a failure, or its plan was aborted."""

    def __init__(self, message: str, entry: str = "", status: int = 0) -> None:
        super().__init__(message)
        self.entry, self.status = entry, status


class RankError(DeviceError):
    """A rank has died, stopped or failed, and the others with it."""


def brief(value: object, limit: int = 80) -> str:
    """Returns a value for an error message: quoted, on one line, and short whatever its size."""
    if isinstance(value, int) and value.bit_length() > 128:
        return "a huge number"
    text = " ".join(repr(value[:limit] if isinstance(value, str) else value).splitlines())
    return text if len(text) <= limit else text[: limit - 3] + "..."


def reason(error: BaseException) -> str:
    """Returns the first line of another library's error."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__
