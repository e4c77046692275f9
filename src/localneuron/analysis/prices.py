"""What an instance costs for an hour. Users choose a built-in list, or give a CSV or JSON file."""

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
from localneuron.targets.prices import ON_DEMAND, PRICE_LISTS, Price

Prices = Mapping[str, float]
PriceSource = Prices | str | os.PathLike[str] | None

_NAME_COLUMN, _PRICE_COLUMNS = "instance", ("usd_per_hour", "price")
# The `instance` cell with the separators beside it, on a line that also has a price cell.
_CELL = r"(?:^|[,;\t|])[ \t\"']*(?:{})[ \t\"']*(?:[,;\t|]|$)"
_HEADER = re.compile(
    f"(?=.*?{_CELL.format('usd[ _-]+per[ _-]+hour|price')}).*?({_CELL.format(_NAME_COLUMN)})"
)
_AMOUNT = re.compile(r"(?:US\$|USD|\$)? ?(\d*[.,]?\d+(?:e[-+]?\d+)?) ?(?:USD|\$)?", re.IGNORECASE)
_EXAMPLE = "Write a header `instance,usd_per_hour`, and rows such as `inf2.xlarge,0.76`."


class PriceList(dict[str, float]):
    """US dollars an hour by instance type, with the source of each."""

    def __init__(self, prices: Mapping[str, Price]) -> None:
        super().__init__({name: price.usd_per_hour for name, price in prices.items()})
        self.sources = {name: price.source for name, price in prices.items()}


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
    """Yield each row's place in the file, instance name and price. Titles may come before the header."""
    lines = text.split("\n")
    headers = ((i, match[1]) for i, line in enumerate(lines) if (match := _HEADER.match(_plain(line))))
    start, sample = next(headers, (0, ""))
    if not sample:
        raise InputError(
            subject, cause="it has no header with the columns instance and usd_per_hour", fix=_EXAMPLE
        )
    delimiter = csv.Sniffer().sniff(sample, delimiters=",;\t|").delimiter
    rows = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    header = [re.sub(r"[ -]+", "_", _plain(cell)) for cell in next(rows)]
    prices = [i for i, name in enumerate(header) if name in _PRICE_COLUMNS]
    if len(prices) != 1 or header.count(_NAME_COLUMN) != 1:
        raise InputError(
            subject, cause=f"line {start + 1} must name each of the two columns once", fix=_EXAMPLE
        )
    for row in rows:
        cells, place = [_plain(cell) for cell in row], f"line {start + rows.line_num}"
        if not any(cells) or cells[0].startswith("#"):
            continue
        if any(cells[len(header) :]):
            raise InputError(subject, cause=f"{place} has more cells than the header", fix=_EXAMPLE)
        cells += [""] * len(header)
        yield place, cells[header.index(_NAME_COLUMN)], cells[prices[0]]


def _amount(value: object) -> float:
    """Parse a price. No instance costs a thousand dollars an hour, so a comma is a decimal separator."""
    if isinstance(value, str) and (match := _AMOUNT.fullmatch(value.strip())):
        return float(match[1].replace(",", "."))
    return value if isinstance(value, int | float) and not isinstance(value, bool) else math.nan


def read_prices(source: PriceSource = None) -> PriceList:
    """Read `on-demand`, `reserved`, a file or a dict. A type that is left out costs its on-demand rate."""
    source, subject = settings.PRICES.get() if source is None else source, "Invalid prices"
    if isinstance(source, PriceList):
        return source
    if isinstance(source, str) and source in PRICE_LISTS:
        return PriceList(PRICE_LISTS[source])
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
    return PriceList(ON_DEMAND | {name: Price(rate, "your own price") for name, rate in given.items()})


def per_million(usd_per_hour: float | None, per_second: float) -> float | None:
    return usd_per_hour / 3600 / per_second * 1e6 if usd_per_hour and per_second else None
