"""Finds out how a chat template is told whether to think and how hard, and passes a request's wishes on in that way."""

import re
from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeAlias

from hotloop.core.errors import RejectionError

Variables: TypeAlias = dict[str, Any]

EFFORTS = "minimal", "low", "medium", "high", "xhigh", "max"
NO_THINK = "/no_think"  # Some templates look for this in the messages, and have no variable.
_NO_EFFORTS = "none", "no_think"
_EFFORT_NAMES = "reasoning_effort", "thinking_effort", "reasoning_strength"
# Each variable that templates use as a switch, with its values for off and for on.
_SWITCHES: dict[str, tuple[object, object]] = {
    "enable_thinking": (False, True),
    "thinking": (False, True),
    "reasoning": (False, True),
    "disable_reasoning": (True, False),
    "thinking_mode": ("disabled", "enabled"),
    "thinking_budget": (0, -1),
}


class Switches:
    """What one template does with the variables for reasoning.

    A name in the source may be the template's own local variable, so each is tried on a short conversation. That
    happens once, when a request first needs the answer.
    """

    def __init__(self, source: str, render: Callable[[str, Variables], str]) -> None:
        """`render` runs the template on one message from a user, with these variables."""
        self._source, self._render = source, render

    def variables(self, given: Variables, effort: str | None) -> Variables:
        """Adds the template's own names for `enable_thinking` and the effort. A name that was given keeps its value."""
        thinks, effort = given.get("enable_thinking"), given.get("reasoning_effort") or effort
        if not isinstance(thinks, bool):
            thinks = False if effort in _NO_EFFORTS else None
        if thinks is None and not effort:
            return given
        own: Variables = {} if thinks is None else {name: _SWITCHES[name][thinks] for name in self._switches}
        if self._effort_name and (fitted := self._effort(effort, thinks)):
            own[self._effort_name] = fitted
        return own | {name: value for name, value in given.items() if name != "reasoning_effort" or name not in own}

    def flag(self, variables: Variables) -> str:
        """Returns the text that the first message needs to turn thinking off, if no variable does that."""
        is_off = variables.get("enable_thinking") is False and NO_THINK in self._source
        return NO_THINK if is_off and self._takes_flag else ""

    def _effort(self, asked: Any, thinks: bool | None) -> Any:
        outputs = self._effort_outputs
        if off := self._no_effort:
            if thinks is False:
                return off
            if thinks and not asked and outputs[off] == outputs[None]:  # It does not think unless it gets an effort.
                asked = "medium"
        elif asked in _NO_EFFORTS or (thinks is False and not asked and not self._switches):
            asked = "low"
        if asked not in EFFORTS or asked in self._noticed:
            return asked
        place = EFFORTS.index(asked)
        if outputs[asked] is None:
            choices = [effort for effort in EFFORTS if outputs[effort] is not None]
        else:  # The template passes over it, which is right only for an effort that may be its default.
            side = {"minimal": ["low"], "xhigh": ["high", "max"], "max": ["high", "xhigh"]}.get(asked, [])
            choices = [effort for effort in side if effort in self._noticed]
        # Of two that are equally near, the higher wins.
        return min(reversed(choices), key=lambda effort: abs(EFFORTS.index(effort) - place), default=asked)

    def _output(self, variables: Variables, text: str = "Hello") -> str | None:
        try:
            return self._render(text, variables)
        except RejectionError:
            return None

    @cached_property
    def _words(self) -> frozenset[str]:
        """The words of the source, apart from attributes such as `message.thinking`."""
        return frozenset(re.findall(r"(?<![.\w])\w+", self._source))

    @cached_property
    def _switches(self) -> list[str]:
        outputs = {n: {self._output({n: value}) for value in _SWITCHES[n]} for n in _SWITCHES if n in self._words}
        return [name for name, both in outputs.items() if len(both - {None}) == 2]

    @cached_property
    def _takes_flag(self) -> bool:
        flagged = self._output({}, "Hello" + NO_THINK)
        return not self._switches and flagged not in (None, self._output({})) and NO_THINK not in str(flagged)

    @cached_property
    def _effort_name(self) -> str:
        return next((name for name in _EFFORT_NAMES if name in self._words), "")

    @cached_property
    def _effort_outputs(self) -> dict[str | None, str | None]:
        """The output for no effort, for each known one, and for one that means nothing. It is None if rejected."""
        on = {name: _SWITCHES[name][True] for name in self._switches}
        efforts = None, "unknown", *_NO_EFFORTS, *EFFORTS
        return {effort: self._output(on | ({self._effort_name: effort} if effort else {})) for effort in efforts}

    @cached_property
    def _noticed(self) -> frozenset[str | None]:
        """The efforts that the template neither rejects nor passes over."""
        outputs = self._effort_outputs
        return frozenset(effort for effort, output in outputs.items() if output not in (None, outputs["unknown"]))

    @cached_property
    def _no_effort(self) -> str:
        """The effort that turns thinking off. A template that only repeats whatever it is given has none."""
        spelled = (word for word in _NO_EFFORTS if re.search(f"[\"']{word}[\"']", self._source))
        return next((word for word in spelled if word in self._noticed), "")
