"""A published figure, paired with what localneuron computes for it."""

import csv
from collections.abc import Callable
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from localneuron.compiler.cost import Machine
from localneuron.targets.calibration import Calibration
from localneuron.targets.instances import INSTANCE_TYPES

Row = dict[str, str]
Model = Callable[[Machine], float]


class Kind(StrEnum):
    SERVING_MEMORY = "Serving memory"
    TRAINING_MEMORY = "Training memory"
    TTFT = "TTFT"
    TPOT = "TPOT"
    CALL = "Encoders and CNNs"
    TRAINING = "Training step"
    GENERATION = "T5's generation loop"
    COLLECTIVE = "Collectives"


class Case(NamedTuple):
    kind: Kind
    family: str  # The cases that are held out together.
    label: str
    instance: str
    measured: float  # Seconds or bytes.
    model: Model

    @property
    def version(self) -> int:
        return INSTANCE_TYPES[self.instance].chip.core_version

    def predicted(self, calibration: Calibration | None = None) -> float:
        instance = INSTANCE_TYPES[self.instance]
        return self.model(Machine(instance, instance.chip.lnc_sizes[0], calibration))


def rows_of(name: str) -> list[Row]:
    """Read a table of measurements, without the rows that give a reason to leave them out."""
    with open(Path(__file__).with_name(name), newline="") as file:
        return [row for row in csv.DictReader(file) if not row["left_out"]]
