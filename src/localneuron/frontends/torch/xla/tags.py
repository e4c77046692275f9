"""`utils.checkpoint_tagger`: name checkpoints, such as "best" and "last", and remove those with no name."""

import json
from collections.abc import Callable
from typing import Any, Self

Remover = Callable[[str], Any] | None


class CheckpointTagger:
    def __init__(self, remover: Remover = None) -> None:
        self._remover = remover
        self._paths: dict[str, str] = {}

    @property
    def tags(self) -> dict[str, str]:
        return self._paths

    def tag(self, name: str, path: str) -> None:
        old, self._paths[name] = self._paths.get(name, path), path
        if self._remover and old not in self._paths.values():
            self._remover(old)

    def save_to_json(self) -> str:
        return json.dumps(self._paths)

    @classmethod
    def load_from_json(cls, str_json: str, remover: Remover = None) -> Self:
        tagger = cls(remover)
        tagger._paths.update(json.loads(str_json))
        return tagger
