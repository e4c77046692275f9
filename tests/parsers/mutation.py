"""Seeded damage to bytes, JSON and text, and the loop that feeds it to a parser."""

import copy
import json
import math
import random
import traceback

import pytest

from localneuron.errors import LocalNeuronError

ODD_NUMBERS = [0, 1, -1, 2, 3, 255, 2**31, 2**53, 2**63 - 1, 2**63, 2**64, 10**400]
ODD_NUMBERS += [0.5, 1.0, -0.0, 5e-324, 1e308, math.inf, math.nan]
ODD_TEXTS = ["", " ", "0", "f32", "../x", "\0", "\ud800", "é²٣", "%s{}", "\x1b[2J", "</script>", "x" * 5000]
ODD_VALUES = [None, True, False, [], {}, [[]], [0], [None] * 4, {"": 0}, *ODD_NUMBERS, *ODD_TEXTS]


def rounds(quick):
    """Runs a test with `quick` seeds, and with ten times as many under --exhaustive."""
    longer = pytest.param(range(quick, 11 * quick), marks=pytest.mark.exhaustive, id="long")
    return pytest.mark.parametrize("seeds", [pytest.param(range(quick), id="quick"), longer])


def fuzz(attempt, seeds):
    """`attempt` takes a random generator, and tells whether its input was accepted, or raises our error."""
    faults, outcomes = {}, set()
    for seed in seeds:
        try:
            outcomes.add(attempt(random.Random(seed)))
        except LocalNeuronError as error:
            assert error.cause, f"seed {seed}: {error}"
            outcomes.add(False)
        except Exception as error:
            last = traceback.extract_tb(error.__traceback__)[-1]
            report = "".join(traceback.format_exception(error, limit=-3))[:1500]
            faults.setdefault((type(error), last.filename, last.lineno), f"seed {seed}: {report}")
    if faults:
        pytest.fail("\n".join(faults.values()), pytrace=False)
    assert outcomes == {True, False}, "the damage must be neither always harmless nor always fatal"


def damaged_bytes(draw, data):
    data = bytearray(data)
    for _ in range(draw.choice([1, 1, 2, 8])):
        at, length = draw.randrange(len(data) + 1), draw.choice([1, 1, 1, 4, 8, 64])
        old = data[at : at + length]
        flipped = bytes(byte ^ 1 << draw.randrange(8) for byte in old)
        choices = [
            flipped,
            flipped,
            draw.randbytes(len(old)),
            b"\xff" * len(old),
            bytes(len(old)),
            b"",
            old * 2,
        ]
        data[at : at + length] = draw.choice(choices)
    return bytes(data)


def damaged_value(draw, value):
    """Goes down a level at a time, so that a long list does not draw all the damage to itself."""
    if not isinstance(value, dict | list) or not value or draw.random() < 0.05:
        alike = ODD_TEXTS if isinstance(value, str) else ODD_NUMBERS
        return draw.choice(draw.choice([alike, ODD_VALUES]))
    value = copy.copy(value)
    key, other = draw.choices(list(value) if isinstance(value, dict) else range(len(value)), k=2)
    match draw.randrange(12):
        case 0:
            del value[key]
        case 1:
            value[key], value[other] = value[other], value[key]
        case 2 if isinstance(value, dict):
            value[draw.choice(ODD_TEXTS)] = draw.choice([value[key], value.pop(key)])
        case 2:
            value.append(value[key])
        case _:
            value[key] = damaged_value(draw, value[key])
    return value


def damaged_json(draw, text):
    if draw.random() < 0.1:
        return damaged_bytes(draw, text)
    return json.dumps(damaged_value(draw, json.loads(text))).encode()


def strict_json(text):
    """As programs in other languages read it: NaN and Infinity are not JSON."""

    def refuse(word):
        raise ValueError(f"{word} is not JSON")

    return json.loads(text, parse_constant=refuse)
