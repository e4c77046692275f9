"""What a saved module remembers of the calls that configured it."""

import json
from dataclasses import asdict, dataclass

from localneuron.compiler.neff.read import version_error

# Of what a saved module holds beside its NEFF. Raise it with any change, and keep reading the older ones.
FORMAT_VERSION = 1


@dataclass
class Settings:
    dynamic_batching: bool = False
    lazy_load: bool = False
    async_load: bool = False
    shared_state_bytes: int | None = None  # For buckets that share their state: all of it.

    def dumps(self) -> str:
        return json.dumps({"format": FORMAT_VERSION, **asdict(self)})

    @classmethod
    def loads(cls, text: str) -> "Settings":
        fields = json.loads(text)
        if (format := fields.pop("format")) > FORMAT_VERSION:
            raise version_error(f"saved model format {FORMAT_VERSION}", f"format {format}")
        return cls(**fields)
