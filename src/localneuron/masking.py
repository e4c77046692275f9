"""Keep secrets out of reports, profiles and lists of processes.

One rule says what a secret is: the value of a name that holds KEY, SECRET or PASSWORD, or ends in TOKEN.
"""

import os
import re
from collections.abc import Iterable, Sequence

MASK = "..."
_SHORTEST_SOUGHT = 8  # A shorter value, such as 1 or true, would be found in innocent text.
_SECRET_NAME = re.compile("KEY|SECRET|PASSWORD|TOKEN$", re.IGNORECASE)

_NAME = r"(?<![\w-])(?P<name>[\w-]+)"
_OPTION = r"(?<![\w-])(?P<name>--?[A-Za-z][\w.-]*)"
_QUOTED = r"""(?P<quote>["'])(?P<value>(?:\\.|(?!(?P=quote))[^\\\n])+)"""
_WORD = r"""(?P<value>[^\s"'&;|]+)"""
# In code only a string can be a secret, since `key = self.k_proj(x)` is none.
_IN_CODE = [
    re.compile(rf"{_NAME}\s*(?::\s*\w+\s*)?[!=]?=\s*[bfr]?{_QUOTED}"),
    re.compile(rf"""["']{_NAME}["']\s*(?::|\]\s*=)\s*[bfr]?{_QUOTED}"""),
    re.compile(rf"""(?:\.get|env|setdefault)\(\s*["']{_NAME}["']\s*,\s*(?:default=)?{_QUOTED}"""),
    re.compile(rf"""{_OPTION}(?:\s+|["']\s*,\s*(?:default=)?){_QUOTED}"""),
    re.compile(rf"{_OPTION}(?:=| +(?!-)){_WORD}"),
    re.compile(rf"""[?&"']{_NAME}={_WORD}"""),
]
_IN_COMMANDS = [*_IN_CODE, re.compile(rf"{_NAME}={_WORD}")]
# These need no name: a URL's password, an HTTP credential, and the tokens of Hugging Face, GitHub and AWS.
_UNNAMED = re.compile(
    r"(?<=://)[^\s/@]+(?=@)|(?<=Bearer )[\w.~+/=-]{8,}"
    r"|\b(?:hf|gh[opsu])_[A-Za-z0-9]{20,}|\bgithub_pat_\w{20,}|\bA[KS]IA[A-Z0-9]{16}\b"
)


def is_secret(name: str) -> bool:
    return _SECRET_NAME.search(name) is not None


def _named_values(text: str, patterns: Iterable[re.Pattern[str]]) -> list[tuple[int, int]]:
    """Where they are. Matches may overlap, as in `--env "TOKEN=value"`."""
    spans = []
    for pattern in patterns:
        position = 0
        while match := pattern.search(text, position):
            spans += [match.span("value")] * is_secret(match["name"])
            position = match.end("name")
    return spans


def _masked(text: str, patterns: Iterable[re.Pattern[str]], known: Iterable[str]) -> str:
    spans = _named_values(text, patterns) + [match.span() for match in _UNNAMED.finditer(text)]
    for value in (*known, *(os.environ[name] for name in os.environ if is_secret(name))):
        if len(value) >= _SHORTEST_SOUGHT and value in text:
            spans += [match.span() for match in re.finditer(re.escape(value), text)]
    parts, position = [], 0
    for start, end in sorted(spans):
        parts += [text[position:start], MASK] * (start >= position)
        position = max(position, end)
    return "".join(parts) + text[position:]


def mask_code(line: str, known: Iterable[str] = ()) -> str:
    """A line of source without its secrets, those of the environment, and the `known` ones."""
    return _masked(line, _IN_CODE, known)


def mask_text(text: str, known: Iterable[str] = ()) -> str:
    """As `mask_code`, for a message, a log or a shell command, in which values have no quotes."""
    return _masked(text, _IN_COMMANDS, known)


def _whole_secret(previous: str, word: str) -> str:
    """The end of a command's word that is a secret's value, spaces and all."""
    if re.fullmatch(_OPTION, previous) and is_secret(previous) and not word.startswith("--"):
        return word
    name, _, value = word.partition("=")
    is_script = re.fullmatch("-[a-z]*c", previous)  # As after `sh -c`, where a space ends the value.
    return value if re.fullmatch(r"[\w.+-]+", name) and is_secret(name) and not is_script else ""


def secrets_of(command: Sequence[str]) -> list[str]:
    """The secret values that a command is given, which its messages may repeat."""
    parts = (word[start:end] for word in command for start, end in _named_values(word, _IN_COMMANDS))
    return [*filter(None, map(_whole_secret, ["", *command], command)), *parts]


def mask_command(command: Sequence[str]) -> list[str]:
    known, values = secrets_of(command), map(_whole_secret, ["", *command], command)
    return [
        word.removesuffix(value) + MASK if value else mask_text(word, known)
        for word, value in zip(command, values, strict=True)
    ]
