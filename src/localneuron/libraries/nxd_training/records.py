"""The records of a data set: JSON, an Arrow file, or a folder that `datasets` has saved."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from localneuron.errors import InputError
from localneuron.libraries.nxd_training.extras import imported


def bad_data(path: Any, cause: str) -> InputError:
    return InputError(f"Invalid data: {path}", cause=cause)


def _json_records(path: Path) -> Iterator[Any]:
    """One to a line, or one array of them."""
    with open(path, "rb") as file:
        encoding = json.detect_encoding(file.read(4))
    with open(path, encoding=encoding) as file:
        for number, line in enumerate(file, 1):
            text = line.strip(" \t\r\n\x1a\ufeff")
            try:
                if number == 1 and text.startswith("["):
                    yield from json.loads(text + file.read())
                elif text:
                    yield json.loads(text)
            except (json.JSONDecodeError, RecursionError) as error:
                raise bad_data(path, f"line {number} is not JSON: {error}") from None


def read_records(name: str) -> Any:
    path = Path(name).expanduser()
    try:
        if path.suffix.lower() in (".json", ".jsonl"):
            return list(_json_records(path))
        path.stat()
        datasets = imported("datasets")
        found = datasets.load_from_disk(path) if path.is_dir() else datasets.Dataset.from_file(str(path))
    except InputError:
        raise
    except (OSError, ValueError) as error:
        raise bad_data(path, str(error)) from None
    return found["train"] if isinstance(found, dict) else found
