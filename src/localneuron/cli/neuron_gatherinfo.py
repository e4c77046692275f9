"""`neuron-gatherinfo.py`: collect what a bug report needs into a folder and an archive. It sends nothing."""

import argparse
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
from collections.abc import Iterator, Sequence
from importlib import metadata
from pathlib import Path

from localneuron import differences, settings
from localneuron.cli.command import run_command
from localneuron.errors import HostError, InputError
from localneuron.files import atomic_write, make_folder, read_text
from localneuron.masking import is_secret, mask_text

differences.Matched(
    "`neuron-gatherinfo.py --modeldata` takes every file, and `--filter` is a list of patterns.", "inferred"
)
differences.Harmless(
    "Secrets are masked in the commands that `neuron-ls` shows, and in the logs of `neuron-gatherinfo.py`.",
    "inferred",
)

_NAME = "neuron-gatherinfo"
_COMMANDS = {
    "lscpu": "lscpu",
    "uname": "uname -a",
    "free": "free -b",
    "neuronx-cc": "neuronx-cc --version",
    "neuron-ls": "neuron-ls",
    "localneuron": "localneuron --version",
}
_LOGS = ("*.log", "log-neuron-cc*.txt", "all_metrics.csv", "command.txt")
_SYSLOGS = ("/var/log/syslog", "/var/log/messages")
_STAMP = re.compile(r"\d{4}-\S+|\w{3} [ \d]\d [\d:]{8}")
_TIMEOUT_SECONDS = 60


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog=f"{_NAME}.py", description="Gather facts for a bug report.")
    add = parser.add_argument
    add("--additionalfileordir", type=Path, metavar="ADDFLDIR", help="something more to include, whole")
    add("-c", "--compileroutdir", type=Path, metavar="CCDIR", help="the compiler's work folder")
    add("-i", "--include", action="store_true", help="keep the timestamps of the syslog's other lines")
    add("-f", "--filter", metavar="FILTERFILE", help="patterns of the syslog's lines to keep, one a line")
    add("-m", "--modeldata", action="store_true", help="include graphs and weights, and not only logs")
    add("-o", "--out", type=Path, required=True, metavar="OUTDIR")
    add("-r", "--runtimeoutdir", type=Path, metavar="RTDIR", help="the folder of the runtime's files")
    add("-s", "--stdout", type=Path, required=True, help="a file with what the compiler printed")
    add("-v", "--verbose", action="store_true")
    args = parser.parse_args(argv)
    return run_command(lambda: _run(args))


def _output_of(command: str) -> bytes:
    name, *arguments = command.split()
    program = shutil.which(name, path=sysconfig.get_path("scripts")) or name
    try:
        done = subprocess.run([program, *arguments], capture_output=True, timeout=_TIMEOUT_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"{command}: {error}\n".encode()
    return done.stdout + done.stderr


def _patterns(path: str | None) -> list[re.Pattern[str]]:
    lines = read_text(path, "filter file").splitlines() if path else ["nrtd|NRT|neuron|kernel:"]
    try:
        return [re.compile(line.strip()) for line in lines if line.strip()]
    except re.error as error:
        raise InputError(f"Invalid filter file: {path}", cause=f"{error.pattern!r}: {error}") from None


def _syslog(patterns: Sequence[re.Pattern[str]], keeps_times: bool) -> Iterator[str]:
    for path in (path for path in _SYSLOGS if os.access(path, os.R_OK)):
        with open(path, errors="replace") as file:
            for line in file:
                if any(pattern.search(line) for pattern in patterns):
                    yield line.rstrip("\n")
                elif keeps_times and (stamp := _STAMP.match(line)):
                    yield stamp[0]


def _masked(data: bytes) -> bytes:
    return mask_text(data.decode(errors="surrogateescape")).encode(errors="surrogateescape")


def _copy_masked(source: Path, target: Path) -> None:
    with open(source, "rb") as log, open(target, "wb") as copy:
        while lines := log.readlines(2**20):
            copy.write(_masked(b"".join(lines)))


def _copy(source: Path, target: Path, wanted: Sequence[str], avoided: Path) -> None:
    """Copy the matching files. Links are not followed, so nothing from outside the folder gets in."""
    for path in source.rglob("*") if source.is_dir() else [source.resolve()]:
        is_plain = path.is_file() and not path.is_symlink() and not path.resolve().is_relative_to(avoided)
        if is_plain and any(map(path.match, wanted)):
            name = path.relative_to(source) if source.is_dir() else Path(source.name)
            is_log = target.name == "stdout" or any(map(path.match, _LOGS))
            (_copy_masked if is_log else shutil.copyfile)(
                path, make_folder((target / name).parent) / name.name
            )


def _run(args: argparse.Namespace) -> int:
    wanted = ("*",) if args.modeldata else _LOGS
    sources = {
        "stdout": (args.stdout, ("*",)),
        "compiler": (args.compileroutdir, wanted),
        "runtime": (args.runtimeoutdir, wanted),
        "additional": (args.additionalfileordir, ("*",)),
    }
    for path, _ in sources.values():
        if path is not None and not path.exists():
            raise InputError(f"Cannot read {path}", cause="there is no such file or folder")
    patterns, folder = _patterns(args.filter), (args.out / _NAME).resolve()
    if folder.exists():
        cause = "it may hold model data from an earlier run, which would go into the archive"
        raise InputError(f"{folder} exists", cause=cause, fix="Move it away, or choose another --out.")
    make_folder(folder)
    names = {setting.name for setting in settings.declared() if not is_secret(setting.name)}
    facts = {
        "python": [sys.version, *sorted(f"{d.name}=={d.version}" for d in metadata.distributions())],
        "environment": [f"{name}={os.environ[name]}" for name in sorted(names) if name in os.environ],
        "syslog": _syslog(patterns, args.include),
    }
    try:
        for name, command in _COMMANDS.items():
            if args.verbose:
                print(f"Running cmd: {command} and capturing output in file: {folder}/report-{name}.txt")
            (folder / f"report-{name}.txt").write_bytes(_masked(_output_of(command)))
        for name, lines in facts.items():
            with open(folder / f"report-{name}.txt", "w", errors="backslashreplace") as report:
                report.writelines(f"{mask_text(line)}\n" for line in lines)
        for name, (path, kinds) in sources.items():
            if path is not None:
                _copy(path, folder / name, kinds, avoided=folder)
    except OSError as error:
        raise HostError(f"Cannot gather {error.filename}", cause=str(error.strerror)) from None
    with atomic_write(archive := f"{folder}.tar.gz") as file, tarfile.open(fileobj=file, mode="w:gz") as tar:
        tar.add(folder, _NAME)
    print(f"*****\nArchive created at:\n{archive}\nFrom directory:\n{folder}\n*****")
    if args.modeldata:
        print("Based on your command line option, it holds the model's graph and weights.")
    return 0
