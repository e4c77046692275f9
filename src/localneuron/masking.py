"""Keep secrets out of reports, profiles and lists of processes.

A secret is the value of a name that holds KEY, SECRET or PASSWORD, or ends in TOKEN. A few credentials,
such as a URL's password, are also recognised by their own form.
"""

import os
import re
import shlex
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

MASK = "..."
_SHORTEST_SOUGHT = 8  # A shorter value, such as 1 or true, would be found in innocent text.
_SECRET_NAME = re.compile("KEY|SECRET|PASSW(OR)?D|PASSPHRASE|(TOKEN|AUTHORIZATION)$", re.IGNORECASE)
# Prose has colons and spaces too, as in `KeyError: 5` and `missing keys: bias`. So where only one of
# those stands between a name and a value, the name must say more plainly that it is a secret's.
_PLAIN_NAME = (
    r"(?i:[\w.-]*(?:token|secrets?|passw(?:or)?ds?|passphrase|[a-z][._-]key"
    r"|(?:api|access|secret|private|license|auth)[._-]?keys?(?:[._-]?id)?))"
)

_NAME = r"(?<![\w-])(?P<name>[\w-]+)"
_OPTION = r"(?<![\w-])(?P<name>--?[A-Za-z][\w.-]*)"
_QUOTED = r"""(?P<quote>["'])(?P<value>(?:\\.|(?!(?P=quote))[^\\\n])+)"""
_WORD = r"""(?P<value>[^\s"'&;|]+)"""
# The value of a setting in YAML, an INI file or a header, unless it is plainly no secret.
_SETTING_VALUE = (
    r"""(?!(?:None|null|[Tt]rue|[Ff]alse|-?[\d.]{1,3})(?![^\s,)}]))"""
    r"""(?P<value>(?:(?!&\w+=)[^\s"'])*[^\s"',}&])"""
)
_SCHEMES = "(?:basic|bearer|token|digest|negotiate|apikey)"
# In code only a string can be a secret, since `key = self.k_proj(x)` is none.
_IN_CODE = [
    re.compile(rf"{_NAME}\s*(?::\s*\w+\s*)?[!=]?=\s*[bfr]?{_QUOTED}"),
    re.compile(rf"""["']{_NAME}["']\s*(?::|\]\s*=)\s*[bfr]?{_QUOTED}"""),
    re.compile(rf"""(?:\.get|env|setdefault)\(\s*["']{_NAME}["']\s*,\s*(?:default=)?{_QUOTED}"""),
    re.compile(rf"""{_OPTION}(?:\s+|["']\s*,\s*(?:default=)?){_QUOTED}"""),
    re.compile(rf"{_OPTION}(?:=| +(?!-)){_WORD}"),
    re.compile(rf"""[?&"']{_NAME}={_WORD}"""),
]
_SETTINGS = [
    re.compile(rf"""(?<![\w.-])(?P<name>{_PLAIN_NAME})["']?[ \t]*[:=][ \t]*{value}""")
    for value in (_QUOTED, _SETTING_VALUE)
]
_IN_TEXT = [*_IN_CODE, *_SETTINGS, re.compile(rf"{_NAME}={_WORD}")]
# These need no name: a URL's password, an HTTP credential, and the tokens of Hugging Face, GitHub and AWS.
_UNNAMED = [
    re.compile(r"""://(?P<value>[^\s/@:]*:(?!\d+/)[^\s"']*|[^\s/"']+)@"""),
    re.compile(r"Bearer (?P<value>[\w.~+/=-]{8,})"),
    re.compile(rf"""(?i)authorization["']?\s*[:=]\s*(?:f?["'])?(?:{_SCHEMES} +)?+(?P<value>[^\s"']+)"""),
    re.compile(r"""(?i)\bcookie: *(?P<value>[^\n"'=]+=[^\n"']+)"""),
    re.compile(r"\b(?P<value>(?:hf|gh[opsu])_[A-Za-z0-9]{20,}|github_pat_\w{20,}|A[KS]IA[A-Z0-9]{16}\b)"),
]


def is_secret(name: str) -> bool:
    return _SECRET_NAME.search(name) is not None


def _find(text: str, patterns: Iterable[re.Pattern[str]]) -> list[tuple[int, int]]:
    """The spans of the secrets in a text. Matches may overlap, as in `--env "TOKEN=value"`."""
    spans = [match.span("value") for pattern in _UNNAMED for match in pattern.finditer(text)]
    for pattern in patterns:
        position = 0
        while match := pattern.search(text, position):
            spans += [match.span("value")] * is_secret(match["name"])
            position = match.end("name")
    return spans


def _replace(text: str, spans: Iterable[tuple[int, int]]) -> str:
    parts, position = [], 0
    for start, end in sorted(spans):
        parts += [text[position:start], MASK] * (start >= position)
        position = max(position, end)
    return "".join(parts) + text[position:]


def _masked(text: str, patterns: Iterable[re.Pattern[str]], known: Iterable[str]) -> str:
    spans = _find(text, patterns)
    for value in (*known, *(os.environ[name] for name in os.environ if is_secret(name))):
        for form in {value, repr(value)[1:-1]} if len(value) >= _SHORTEST_SOUGHT else ():
            spans += [match.span() for match in re.finditer(re.escape(form), text)] if form in text else []
    return _replace(text, spans)


def mask_code(line: str, known: Iterable[str] = ()) -> str:
    """Mask a line of source: its own secrets, those of the environment, and the `known` ones."""
    spans = [
        (string.start("value") + start, string.start("value") + end)
        for string in re.finditer(rf"{_QUOTED}(?P=quote)?", line)
        for start, end in _find(string["value"], _SETTINGS)
    ]
    return _masked(_replace(line, spans), _IN_CODE, known)


def mask_text(text: str, known: Iterable[str] = ()) -> str:
    """Mask a message, a log or a shell command. Unlike in source, a value there needs no quotes."""
    return _masked(text, _IN_TEXT, known)


def _secret_arguments(command: Sequence[str]) -> Iterator[str]:
    """For each word of a command, the end of it that is a secret, spaces and all. Else an empty string."""
    is_in_list = False  # After an option that may take several secrets, as in `--api-keys A B`.
    for previous, word in zip(["", *command], command, strict=False):
        name, _, value = word.partition("=")
        is_script = re.fullmatch("-[a-z]*c", previous)  # As after `sh -c`, where a space ends the value.
        is_option = word.startswith("-")
        follows_option = re.fullmatch(_OPTION, previous) and is_secret(previous) and not word.startswith("--")
        is_in_list = is_in_list and not (is_option or word.endswith((".py", ".sh")) or shutil.which(word))
        if follows_option or is_in_list or (re.fullmatch(_PLAIN_NAME, previous) and not is_option):
            yield word
        else:
            yield value if re.fullmatch(r"[\w.+-]+", name) and is_secret(name) and not is_script else ""
        is_in_list = is_in_list or (is_option and re.fullmatch(_PLAIN_NAME, name) is not None)


def _secrets_of_script(word: str) -> list[str]:
    """The secret arguments within a word that is itself a command line, as after `sh -c`."""
    words: list[str] = []
    with suppress(ValueError):
        lexer = shlex.shlex(word, posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        words = ["--" if not each.strip("();<>|&") else each for each in lexer]
    return [*filter(None, _secret_arguments(words))] if len(words) > 1 else []


def secrets_of(command: Sequence[str]) -> list[str]:
    """The secret values that a command is given, which its messages may repeat."""
    found = [*filter(None, _secret_arguments(command))]
    for word in command:
        found += [*_secrets_of_script(word), *(word[start:end] for start, end in _find(word, _IN_TEXT))]
    return found + [value.partition(":")[2] for value in found if ":" in value]  # The password of a URL.


def mask_command(command: Sequence[str]) -> list[str]:
    known, masked = secrets_of(command), []
    for word, value in zip(command, _secret_arguments(command), strict=True):
        patterns = (rf"(?<![\w-]){re.escape(each)}(?![\w-])" for each in _secrets_of_script(word))
        spans = [match.span() for pattern in patterns for match in re.finditer(pattern, word)]
        masked.append(word.removesuffix(value) + MASK if value else mask_text(_replace(word, spans), known))
    return masked
