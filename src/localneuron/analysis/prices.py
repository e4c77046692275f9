"""What an instance costs for an hour. Users replace the built-in rates with a CSV or JSON file."""

import csv
import difflib
import math
import os
import re
import unicodedata
from collections.abc import Iterator, Mapping

from localneuron import files, settings
from localneuron.errors import InputError
from localneuron.targets.instances import INSTANCE_TYPES, InstanceType

Prices = Mapping[str, float]
PriceSource = Prices | str | os.PathLike[str] | None

_NAME_COLUMN, _PRICE_COLUMNS = "instance", ("usd_per_hour", "price")
_AMOUNT = re.compile(r"(?:US\$|USD|\$)? ?(\d*[.,]?\d+(?:e[-+]?\d+)?) ?(?:USD|\$)?", re.IGNORECASE)
_EXAMPLE = "Write a header `instance,usd_per_hour`, and rows such as `inf2.xlarge,0.76`."


def instance_named(name: object, subject: str = "Unknown instance type") -> InstanceType:
    if not isinstance(name, str) or name not in INSTANCE_TYPES:
        near = difflib.get_close_matches(str(name), INSTANCE_TYPES, n=1, cutoff=0.8)
        fix = f"Did you mean {near[0]}?" if near else f"Use one of {', '.join(INSTANCE_TYPES)}."
        raise InputError(subject, cause=f"no instance type is called {name!r:.80}", fix=fix)
    return INSTANCE_TYPES[name]


def _plain(cell: str) -> str:
    visible = (c for c in unicodedata.normalize("NFKC", cell) if unicodedata.category(c) != "Cf")
    return "".join(visible).strip().strip("\"'").strip().lower()


def _csv_rows(text: str, subject: str) -> Iterator[tuple[str, str, str]]:
    """Each row's line, name and price. The header tells the separator, and titles may come before it."""
    lines = text.split("\n")
    for start, line in enumerate(lines):
        for separator in ",;\t|":
            header = [re.sub(r"[ -]+", "_", _plain(cell)) for cell in line.split(separator)]
            prices = [i for i, name in enumerate(header) if name in _PRICE_COLUMNS]
            if _NAME_COLUMN not in header or not prices:
                continue
            if len(prices) > 1 or header.count(_NAME_COLUMN) > 1:
                raise InputError(subject, cause=f"line {start + 1} names a column twice", fix=_EXAMPLE)
            rows = csv.reader(lines[start + 1 :], delimiter=separator, skipinitialspace=True)
            for row in rows:
                cells, place = [_plain(cell) for cell in row], f"line {start + 1 + rows.line_num}"
                if not any(cells) or cells[0].startswith("#"):
                    continue
                if any(cells[len(header) :]):
                    raise InputError(subject, cause=f"{place} has more cells than the header", fix=_EXAMPLE)
                cells += [""] * len(header)
                yield place, cells[header.index(_NAME_COLUMN)], cells[prices[0]]
            return
    raise InputError(
        subject, cause="it has no header with the columns instance and usd_per_hour", fix=_EXAMPLE
    )


def _amount(value: object) -> float:
    """No instance costs a thousand dollars an hour, so a comma can only be a decimal one."""
    if isinstance(value, str) and (match := _AMOUNT.fullmatch(value.strip())):
        return float(match[1].replace(",", "."))
    return value if isinstance(value, int | float) and not isinstance(value, bool) else math.nan


def read_prices(source: PriceSource = None) -> dict[str, float]:
    """US dollars an hour, by instance type. Those that `source` does not name keep the built-in rate."""
    source, subject = settings.PRICES.get() if source is None else source, "Invalid prices"
    text = ""
    if isinstance(source, str | os.PathLike):
        subject, text = f"Invalid prices: {os.fspath(source)}", files.read_text(source, "prices")
        is_json = text.lstrip().startswith(("{", "[")) or subject.lower().endswith(".json")
        source = files.parse_object(text, subject) if is_json else None
    elif source is None:
        source = {}
    given: dict[str, float] = {}
    try:
        rows = _csv_rows(text, subject) if source is None else (("", *item) for item in source.items())
        for place, name, value in rows:
            where = f"{subject}, {place}" if place else subject
            instance, price = instance_named(_plain(str(name)), where).name, _amount(value)
            if not 0 < price < 1e6:
                raise InputError(
                    where, cause=f"the price of {instance}, {value!r:.80}, is no amount of dollars above 0"
                )
            if given.setdefault(instance, price) != price:
                raise InputError(where, cause=f"{instance} has two prices", fix="Remove one of them.")
    except csv.Error as error:
        raise InputError(subject, cause=str(error), fix=_EXAMPLE) from None
    if text and not given:
        raise InputError(subject, cause="it gives no price", fix=_EXAMPLE)
    return {name: row.usd_per_hour for name, row in INSTANCE_TYPES.items() if row.usd_per_hour} | given


def per_million(usd_per_hour: float | None, per_second: float) -> float | None:
    return usd_per_hour / 3600 / per_second * 1e6 if usd_per_hour and per_second else None
