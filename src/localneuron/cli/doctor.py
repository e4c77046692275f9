"""`localneuron doctor`: describe the environment that a program would run in. It imports no framework."""

import argparse
import difflib
import fnmatch
import itertools
import os
import platform
import sysconfig
from collections.abc import Callable, Iterator
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from localneuron import masking, settings, system, version
from localneuron.cli import install
from localneuron.compiler.cache import options
from localneuron.device import core_table, instance
from localneuron.errors import LocalNeuronError
from localneuron.frontends.torch.startup import real_sdk
from localneuron.host import cpu, executables
from localneuron.runtime_log import printable
from localneuron.simulations import current_simulation
from localneuron.targets import releases

_FRAMEWORKS = ("torch", "jax", "jaxlib")
_OPTIONAL = ("transformers", "tensorflow-cpu", "lightning", "boto3")


class Line(NamedTuple):
    text: str
    is_problem: bool = False


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "It exits with 1 if it finds a problem."


def _version_of(name: str) -> str | None:
    return next((each.version for each in metadata.distributions(name=name)), None)


def _versions() -> Iterator[Line]:
    yield Line(
        f"localneuron {version.LOCALNEURON}, as Neuron {releases.selected().name}, on Python "
        f"{platform.python_version()}"
    )
    for needed in install.requirements_of("localneuron"):
        found = _version_of(needed.name)
        is_wrong = not (found and needed.specifier.contains(found, prereleases=True))
        if is_wrong:
            yield Line(
                f"{needed.name} {found or 'is missing'}: install {needed.name}{needed.specifier}", True
            )
        elif needed.name in _FRAMEWORKS:
            yield Line(f"{needed.name} {found} (supported: {needed.specifier})")
    yield from (Line(f"{name} {found}") for name in _OPTIONAL if (found := _version_of(name)))
    for clash in real_sdk():
        yield Line(f"{clash} is the real SDK's: give localneuron a virtual environment of its own", True)


def _clients() -> Iterator[Line]:
    pins = {name: client.package.partition("==") for name, client in install.CLIENTS.items()}
    installed = {package: found for package, _, _ in pins.values() if (found := _version_of(package))}
    for package, found in installed.items():
        names = [name for name, pin in pins.items() if pin[0] == package]
        name = next((name for name in names if pins[name][2] == found), names[0])
        tested, client = pins[name][2], install.CLIENTS[name]
        matching = tested == found
        again = f"run `localneuron install {name}`"
        yield Line(f"{package} {found}" + f" is not tested here: {again} for {tested}" * (not matching))
        required = {each.name for each in install.requirements_of(package)} if matching else ()
        for needed in install.needs(client).values() if matching else ():
            has = _version_of(needed.name)
            if has is None and needed.name not in required:
                yield Line(f"{needed.name} is missing, and some of {package} needs it: {again}")
            elif has is None or not needed.specifier.contains(has, prereleases=True):
                yield Line(f"{package} needs {needed}, and finds {has or 'none'}: {again}", True)
    if installed.keys() >= {"optimum-neuron", "vllm"}:
        for needed in install.requirements_of("optimum-neuron", extra="vllm"):
            if needed.name == "vllm" and installed["vllm"] not in needed.specifier:
                found = f"the plugin of optimum-neuron {installed['optimum-neuron']} needs {needed.name}"
                yield Line(f"{found}{needed.specifier}: run `localneuron install optimum-neuron vllm`", True)
    plugins = [entry.name for entry in metadata.entry_points(group="vllm.platform_plugins")]
    if "vllm" in installed and not plugins:
        yield Line(
            "vLLM has no Neuron plugin: run `localneuron install optimum-neuron`, or add vllm-neuron", True
        )
    elif len(plugins) > 1 and "VLLM_PLUGINS" not in os.environ:
        yield Line(f"vLLM takes one platform plugin: set VLLM_PLUGINS to {' or '.join(plugins)}", True)
    yield from _replaced_commands()
    if not installed:
        yield Line("neither optimum-neuron nor vLLM is installed")


def _replaced_commands() -> Iterator[Line]:
    """A package that is installed later overwrites a command of the same name."""
    for entry in metadata.distribution("localneuron").entry_points.select(group="console_scripts"):
        script = Path(sysconfig.get_path("scripts"), entry.name)
        if not script.exists():
            if script.with_name("localneuron").exists():
                yield Line(
                    f"{entry.name} is gone, as after uninstalling optimum-neuron: reinstall localneuron", True
                )
        elif entry.module.encode() not in (code := script.read_bytes()):
            is_optimums = b"optimum.neuron" in code
            whose = (
                "optimum-neuron's, which calls ours" if is_optimums else "another's: reinstall localneuron"
            )
            yield Line(f"{entry.name} has been replaced by {whose}", not is_optimums)


def _instance() -> Iterator[Line]:
    here = current_simulation().instance
    chosen, devices = here.type, len(here.visible_devices)
    cores = devices * here.cores_per_device
    yield Line(
        f"{chosen.name}, node {here.node}: {devices} visible {chosen.chip.name} devices, {cores} cores"
    )
    table, size = current_simulation().core_table, here.lnc_size
    held = [
        (pid, core)
        for core in range(chosen.physical_cores // size)
        if (pid := table.holder(core * size)) is not None
    ]
    for pid, group in itertools.groupby(held, key=lambda pair: pair[0]):
        numbers = [core for _, core in group]
        which = f"core {numbers[0]} is" if len(numbers) == 1 else f"cores {numbers[0]}-{numbers[-1]} are"
        yield Line(f"{which} held by process {pid}: {core_table.describe(pid).command}")
    if not held:
        yield Line("no core is held")


def _host() -> Iterator[Line]:
    processor = cpu.processor()
    code = "XLA's own code" if processor is None else "AVX-512" if processor.lanes == 16 else "AVX2"
    bf16 = "with" if cpu.has_bf16_instructions() else "without"
    yield Line(f"{len(system.cpus())} CPUs; matmuls use {code}, {bf16} bf16 instructions")


def _variables() -> Iterator[Line]:
    declared = {setting.name: setting for setting in settings.declared()}
    for name, value in sorted(os.environ.items()):
        setting = next(
            (each for pattern, each in declared.items() if fnmatch.fnmatchcase(name, pattern)), None
        )
        shown = f"{name}={masking.MASK if masking.is_secret(name) else value}"
        if setting is not None:
            try:
                setting.get()
                yield Line(
                    f"{shown}  ({setting.effect})" if setting.effect.startswith("No effect") else shown
                )
            except LocalNeuronError:
                yield Line(f"{shown}: it must be {setting.legal}", True)
        elif name.startswith(("LOCALNEURON_", "NEURON_")):
            near = "".join(
                f"; did you mean {other}?" for other in difflib.get_close_matches(name, declared, 1, 0.8)
            )
            yield Line(f"{shown}  (localneuron does not read it{near})")


def _folders() -> Iterator[Line]:
    yield Line(f"state of the instances: {instance.home_folder()}")
    yield Line(f"compile cache: {options.current().location}")
    yield Line(f"host cache: {executables.root()}")


_SECTIONS: dict[str, Callable[[], Iterator[Line]]] = {
    "Versions": _versions,
    "Clients": _clients,
    "Instance": _instance,
    "Host": _host,
    "Variables": _variables,
    "Folders, which outlive an uninstall": _folders,
}


def run(args: argparse.Namespace) -> int:
    problems = 0
    for title, section in _SECTIONS.items():
        lines: list[Line] = []
        try:
            lines.extend(section())
        except LocalNeuronError as error:
            lines += [Line(text, not number) for number, text in enumerate(str(error).splitlines())]
        problems += sum(line.is_problem for line in lines)
        lines = [line._replace(text=masking.mask_text(line.text)) for line in lines]
        print(
            title, *(f"  {'PROBLEM: ' * line.is_problem}{printable(line.text)}" for line in lines), sep="\n"
        )
    return int(problems > 0)
