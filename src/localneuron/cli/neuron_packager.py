"""`neuron-packager`: show or unpack a NEFF, ours or a real one."""

import argparse
import hashlib
import json
import mmap
import os
import shutil
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from localneuron import differences
from localneuron.cli.command import run_command
from localneuron.compiler.neff import archive, header, read
from localneuron.compiler.program import Role
from localneuron.errors import HostError
from localneuron.files import atomic_update
from localneuron.runtime_log import printable

differences.Harmless("`neuron-packager` has `info` and `unpack`; their output is our own.")

_CHUNK = 2**20


def _opened(path: Path) -> tuple[memoryview, header.Header]:
    try:
        if not path.is_file():
            raise HostError(f"Cannot read {path}", cause="there is no such file")
        with open(path, "rb") as file:
            is_empty = not os.fstat(file.fileno()).st_size
            data = memoryview(b"" if is_empty else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    except OSError as error:
        raise HostError(f"Cannot read {path}", cause=str(error.strerror)) from None
    if read.is_ours(data):
        return data, read.verify(data)
    fields, body = header.Header.unpack(data), data[header.SIZE :]
    fields.check_size(len(data))
    # Which of the two a real NEFF uses depends on its packager's version.
    digests = hashlib.sha256(body).digest(), hashlib.md5(body, usedforsecurity=False).digest()
    if any(fields.hash) and not fields.hash.startswith(digests):
        raise header.invalid("it is damaged: its content does not match its hash")
    return data, fields


def _describe(path: Path) -> dict[str, Any]:
    data, fields = _opened(path)
    with archive.opened(data[header.SIZE :]) as (_, files):
        members = {file.name: file.size for file in files}
    description = {
        "name": header.text_of(fields.name),
        "compiled_by": "localneuron" if read.is_ours(data) else "the real AWS Neuron SDK",
        "build": header.text_of(fields.neff_build_version),
        "neff_version": f"{fields.neff_version_major}.{fields.neff_version_minor}",
        "uuid": fields.uuid.hex(),
        "neuron_cores": fields.num_tpb,
        "logical_nc_size": fields.lnc_size,
        "members": members,
    }
    if not read.is_ours(data):
        return description
    compiled = read.parse(data).compiled
    program, memory = compiled.program, asdict(compiled.memory)
    del memory["largest"]
    return description | {
        "flags": " ".join(compiled.flags),
        "inputs": {p.name: str(p.type) for p in program.parameters if p.role is not Role.WEIGHT},
        "outputs": {f"output{i}": str(node.type) for i, node in enumerate(program.graph.outputs)},
        "predicted_device_bytes": memory | {"total": compiled.memory.total},
        "predicted_device_seconds": compiled.schedule.seconds,
        "predicted_busy_seconds": {
            e: getattr(compiled.schedule, e) for e in ("tensor", "vector", "scalar", "dma")
        },
    }


def _info(args: argparse.Namespace) -> int:
    description = _describe(args.neff)
    if args.json:
        print(json.dumps(description, indent=2))
        return 0
    for key, value in description.items():
        label = f"{key.replace('_', ' ')}:"
        if isinstance(value, dict):
            print(label, *(printable(f"  {name:<24} {item}") for name, item in value.items()), sep="\n")
        else:
            print(printable(f"{label:<26} {value}"))
    return 0


def _unpack(args: argparse.Namespace) -> int:
    data, _ = _opened(args.neff)
    target = args.output or Path(args.neff.stem if args.neff.suffix else f"{args.neff.name}.unpacked")
    try:
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise HostError(
                f"Cannot unpack into {target}", cause="it exists", fix="Name another with --output."
            )
        with (
            archive.opened(data[header.SIZE :]) as (tar, files),
            atomic_update(target.resolve().parent) as new,
        ):
            for file in files:
                (path := new / target.resolve().name / file.name).parent.mkdir(parents=True, exist_ok=True)
                member: Any = tar.extractfile(file)
                with open(path, "wb") as output:
                    shutil.copyfileobj(member, output, _CHUNK)
    except OSError as error:
        raise HostError(f"Cannot unpack into {target}", cause=str(error.strerror)) from None
    print(f"Unpacked {len(files)} files into {target}")
    return 0


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="neuron-packager", description="Show or unpack a NEFF.")
    commands = parser.add_subparsers(required=True, metavar="<command>")
    info = commands.add_parser("info", help="Show the header, the tensors and the predictions.")
    info.add_argument("-j", "--json", action="store_true", help="Print JSON.")
    unpack = commands.add_parser("unpack", help="Extract the archive.")
    unpack.add_argument("-o", "--output", type=Path, help="A new folder (default: the NEFF's name).")
    for command, action in ((info, _info), (unpack, _unpack)):
        command.add_argument("neff", type=Path)
        command.set_defaults(action=action)
    args = parser.parse_args(arguments)
    return run_command(lambda: args.action(args))


if __name__ == "__main__":
    sys.exit(main())
