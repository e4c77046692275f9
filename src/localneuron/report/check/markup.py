"""Build HTML in which every string is text, unless `tag` made it."""

from html import escape
from typing import Any


class Markup(str):
    __slots__ = ()


def _content(child: Any) -> str:
    if isinstance(child, list | tuple):
        return "".join(map(_content, child))
    return child if isinstance(child, Markup) else escape(str(child)) if child else ""


def tag(name: str, /, *children: Any, **attributes: Any) -> Markup:
    """Lists of children are flattened, and empty ones left out. `aria_label` becomes `aria-label`."""
    pairs = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{escape(str(value))}"' for key, value in attributes.items()
    )
    return Markup(f"<{name}{pairs}>" + ("" if name == "meta" else f"{_content(children)}</{name}>"))
