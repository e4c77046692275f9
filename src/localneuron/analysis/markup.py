"""Build HTML in which every string is text, unless `tag` made it."""

import base64
import hashlib
from collections.abc import Sequence
from html import escape
from importlib import resources
from typing import Any


class Markup(str):
    __slots__ = ()


def _content(child: Any) -> str:
    if isinstance(child, list | tuple):
        return "".join(map(_content, child))
    return child if isinstance(child, Markup) else escape(str(child)) if child else ""


def tag(name: str, /, *children: Any, **attributes: Any) -> Markup:
    """Build an element. Child lists are flattened, empty ones dropped, and `aria_label` is `aria-label`."""
    pairs = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{escape(str(value))}"' for key, value in attributes.items()
    )
    return Markup(
        f"<{name}{pairs}>" + ("" if name in ("meta", "input") else f"{_content(children)}</{name}>")
    )


def table(rows: Sequence[Sequence[str]], left: int) -> Markup:
    """Build a table. The columns after the first `left` hold numbers."""

    def row(cells: Sequence[str], kind: str) -> Markup:
        return tag(
            "tr", [tag(kind, cell, class_="" if i < left else "number") for i, cell in enumerate(cells)]
        )

    return tag(
        "div", tag("table", row(rows[0], "th"), [row(cells, "td") for cells in rows[1:]]), class_="scroll"
    )


def document(title: str, body: Any, style: str = "", script: str = "") -> str:
    """Build a whole page, whose security policy lets it load nothing and run only `script`."""
    policy = "default-src 'none'; style-src 'unsafe-inline'"
    if script:
        policy += (
            f"; script-src 'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"
        )
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=policy),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", title),
        tag("style", Markup(resources.files(__package__).joinpath("page.css").read_text() + style)),
    )
    content = tag("body", tag("main", body), script and tag("script", Markup(script)))
    return f"<!doctype html>\n{tag('html', head, content, lang='en')}\n"
