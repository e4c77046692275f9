"""What users type: compiler flags, core ranges and every other variable."""

import re
import shlex

import pytest

from localneuron import settings
from localneuron.compiler import flags
from localneuron.compiler.cache import options as cache_options
from localneuron.compiler.inf1 import flags as inf1_flags
from localneuron.errors import LocalNeuronError, SettingError
from localneuron.simulations import current_simulation
from parsers.mutation import fuzz, rounds

NUMBERS = [
    "0",
    "1",
    "2",
    "3",
    "7",
    "15",
    "16",
    "31",
    "32",
    "007",
    "9" * 30,
    "9" * 5000,
    "٣",
    "²",
    "1.5",
    "1e3",
]
MARKS = [
    *",,,---  x=:^/~'\"\\\t\n%",
    "--",
    "",
    "nan",
    "all",
    "é",
    "\udc80",
    "$(id)",
    "{}",
    "s3://",
    "~nobody!",
]

pytestmark = pytest.mark.filterwarnings("ignore::localneuron.errors.DeviceWarning")


def scribble(draw, words=()):
    """Mostly numbers between marks, as ranges and lists are."""
    kinds = [[*NUMBERS, *words], MARKS]
    return "".join(
        draw.choice(kinds[(i + (draw.random() < 0.1)) % 2]) for i in range(draw.choice([1, 3, 3, 5, 6]))
    )


def command_line(draw, table):
    words = []
    for flag in draw.choices(table, k=draw.randint(1, 3)):
        name, choices = draw.choice(flag.names), list(map(str, flag.keywords.get("choices", NUMBERS)))
        name = draw.choice([name] * 9 + [name[:-1], name[1:], name.upper(), scribble(draw), "--internal-x"])
        value = draw.choice([draw.choice(choices)] * 3 + [scribble(draw), draw.choice(MARKS)])
        alone = [[name]] * (9 if flag.keywords.get("action") == "store_true" else 1)
        words += draw.choice([*alone, [name, value], [name, value], [f"{name}={value}"], [f"{name} {value}"]])
    return words


@rounds(400)
def test_compiler_flags(monkeypatch, seeds):
    def attempt(draw):
        words = command_line(draw, flags.FLAGS)
        given = draw.choice([words, " ".join(words), shlex.join(words)])
        in_variable = isinstance(given, str) and draw.random() < 0.5
        monkeypatch.setenv("NEURON_CC_FLAGS", given if in_variable else "")
        cache = cache_options.current()
        assert cache.location and (cache.limits is None or min(cache.limits) >= 0)
        options, _ = flags.parse_exactly(
            settings.CC_FLAGS.get() if in_variable else flags.split(given), target="trn1"
        )
        assert isinstance(options.output, str) and options.verbose >= 0
        # What names a cache entry and is stored in a NEFF must mean the same when it is read again.
        assert flags.parse_exactly(options.code_flags())[0].code_flags() == options.code_flags()
        return True

    fuzz(attempt, seeds)


@rounds(200)
def test_inf1_compiler_flags(seeds):
    def attempt(draw):
        options = inf1_flags.parse(flags.split(command_line(draw, inf1_flags.FLAGS)))
        assert inf1_flags.parse(options.code_flags()).code_flags() == options.code_flags()
        return True

    fuzz(attempt, seeds)


def cores_named(text):
    """The manual's rule, written out again: ascending cores without a gap, of the 32 that there are."""
    found = []
    for part in text.split(","):
        match = re.fullmatch(r"\s*(\d{1,99})\s*(?:-\s*(\d{1,99})\s*)?", part)
        if not match or not int(match[1]) <= int(match[2] or match[1]) < 32:
            return None
        found += range(int(match[1]), int(match[2] or match[1]) + 1)
    return found if found == list(range(found[0], found[-1] + 1)) else None


@rounds(1000)
def test_core_ranges(monkeypatch, seeds):
    def attempt(draw):
        monkeypatch.setenv("NEURON_RT_VISIBLE_CORES", text := scribble(draw).strip() or "0")
        try:
            taken = [core.id for core in current_simulation().acquire_cores()]
        except LocalNeuronError as error:
            assert "Set NEURON_RT_VISIBLE_CORES to" in error.fix
            taken = None
        finally:
            current_simulation().cores.release()
        assert taken == cores_named(text), text
        return taken is not None

    current_simulation().cores.release()
    fuzz(attempt, seeds)


@rounds(8000)
def test_every_variable(monkeypatch, seeds):
    declared = sorted(settings.declared(), key=lambda setting: setting.name)

    def attempt(draw):
        setting = draw.choice(declared)
        with monkeypatch.context() as patch:
            patch.setenv(setting.name, scribble(draw, re.findall(r"[\w.-]+", setting.legal)))
            try:
                setting.get()
            except SettingError as error:
                assert setting.name in error.text and setting.legal in error.fix
                assert len(str(error)) < 2000 and "sys.set_int_max_str_digits" not in error.cause
                return False
        return True

    fuzz(attempt, seeds)
