"""`localneuron libnrt`: write the runtime's C headers and libraries, and say how to link them."""

import argparse
import importlib.util
import shlex
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", type=Path, help="what stands in for /opt/aws/neuron")


def _flags(root: Path, *more: str) -> str:
    return shlex.join([f"-I{root}/include", f"-L{root}/lib", f"-Wl,-rpath,{root}/lib", *more])


def run(args: argparse.Namespace) -> int:
    from localneuron.frontends.nrt.c import build

    build.write(root := args.folder.absolute())
    print(f"Wrote include/nrt/*.h, lib/libnrt.so.1 and lib/libtorchneuron.so in {root}.")
    print(f"\nA program of the runtime API:\n  cc app.c {_flags(root, '-lnrt', '-pthread')}")
    if (torch := importlib.util.find_spec("torch")) and torch.origin:
        libraries = "-ltorchneuron", "-ltorch_cpu", "-lc10", "-lnrt", "-pthread"
        flags = f"{_flags(root)} {_flags(Path(torch.origin).parent, *libraries)}"
        print(f"\nA LibTorch program:\n  c++ -std=c++20 app.cpp {flags}")
    return 0
