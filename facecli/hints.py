"""References to arguments in messages, spelled for the interface that the user called.

The library spells an argument as Python does (`force=True`). The command line calls
`use_command_line_syntax` once, after which the same message shows the flag (`--force`) and omits
every hint that needs an option which the running command lacks. Build such messages when they are
needed, not at import time.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from string.templatelib import Template
lazy import shlex

# The running command's flags by argument name, or None in a program that uses the library. It is
# not a context variable, because worker threads build messages too.
_flags: Mapping[str, str] | None = None


def use_command_line_syntax(flags: Mapping[str, str]) -> None:
    """Spell arguments as command-line flags for the rest of this process.

    Args:
        flags: The running command's flags by argument name, such as {"force": "--force"}.
    """
    global _flags
    _flags = flags


@dataclass(frozen=True)
class Argument:
    """A `Recognizer` argument, for interpolation into an f-string or a hint.

    Attributes:
        name: The parameter's name in `Recognizer`.
        value: The value to show: True for a switch, or None for the name alone.
    """

    name: str
    value: object = None

    @property
    def is_available(self) -> bool:
        """Whether the user can pass this argument to the running command."""
        return _flags is None or self.name in _flags

    def __str__(self) -> str:
        if _flags is None:
            return f"`{self.name}`" if self.value is None else f"{self.name}={self.value!r}"
        flag = _flags.get(self.name, "--" + self.name.replace("_", "-"))
        if self.value is None or self.value is True:
            return flag
        return f"{flag} {shlex.quote(str(self.value))}"


def format_command(name: str, **arguments: object) -> str:
    """Spell a call: `facecli train --encoder sface`, or `Recognizer.train(encoder='sface')`.

    Args:
        name: The name of both the command and the `Recognizer` method.
        **arguments: Its options, with True for a switch.
    """
    options = [str(Argument(key, value)) for key, value in arguments.items()]
    if _flags is None:
        return f"`Recognizer.{name}({', '.join(options)})`"
    return f"`{' '.join(['facecli', name, *options])}`"


def add_hints(cause: str, *hints: str | Template) -> str:
    """Append the alternative next steps that are open to the user to `cause`.

    Args:
        cause: What went wrong, without final punctuation.
        *hints: Imperative phrases. A t-string is omitted if it interpolates an `Argument` that
            the running command lacks.

    Returns:
        "cause; first hint, or second hint", or just `cause`. There is no final period.
    """
    phrases = [_render_hint(hint) for hint in hints if _is_available(hint)]
    if not phrases:
        return cause
    if len(phrases) > 1:
        phrases[-1] = f"or {phrases[-1]}"
    return f"{cause}; {', '.join(phrases)}"


def _is_available(hint: str | Template) -> bool:
    if isinstance(hint, str):
        return True
    return all(value.is_available for value in hint.values if isinstance(value, Argument))


def _render_hint(hint: str | Template) -> str:
    if isinstance(hint, str):
        return hint
    return "".join(
        part if isinstance(part, str) else format(part.value, part.format_spec) for part in hint
    )
