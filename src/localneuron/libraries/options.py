"""Report the options that a program sets and that localneuron does not emulate."""

from collections.abc import Mapping
from typing import Any

from localneuron.differences import IgnoredOption, NotBuilt


def changed(values: Mapping[str, Any], defaults: Mapping[str, Any]) -> list[str]:
    """Return the names whose value differs from its default. None counts as the default."""
    return [name for name, default in defaults.items() if values.get(name) not in (None, default)]


def note_set(declared: IgnoredOption, **options: Any) -> None:
    """Report each option that is true as ignored."""
    for name in filter(options.get, options):
        declared.note(name)


def refuse_set(declared: NotBuilt, owner: str, /, **options: Any) -> None:
    """Raise `NotBuiltError` for the first option that is neither None nor False."""
    for name, value in options.items():
        if value is not None and value is not False:
            raise declared.error(
                f"{owner}'s {name} is not built", cause="it is set, and would change the results"
            )
