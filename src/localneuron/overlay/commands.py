"""Stand-ins for `rm`, `mv`, `cp`, `ln` and `mkdir`, with which scripts rotate their checkpoints.

They are Python programs, so they can read the Python overlay's files, which the real commands cannot.
"""

import argparse
import os
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from localneuron import settings
from localneuron.overlay.store import Store
from localneuron.overlay.view import View

_NAMES = ("cp", "ln", "mkdir", "mv", "rm")
_SWITCHES = {
    "recursive": ("-r", "-R", "-a", "--recursive", "--archive", "--relative"),
    "force": ("-f", "--force"),
    "symbolic": ("-s", "--symbolic"),
    "no_dereference": ("-n", "--no-dereference", "--no-clobber"),
    "no_folder": ("-T", "--no-target-directory"),
    "parents": ("-p", "--parents"),
    "ignored": tuple(f"-{letter}" for letter in "bdHiIlLPuvx"),
}


def create(store: str) -> str:
    """Write the stand-ins into the store. Returns the `PATH` that finds them first."""
    (folder := Path(store, "bin")).mkdir()
    for name in _NAMES:
        words = shlex.join([sys.executable, "-Pc", f"from {__name__} import main; main()", name])
        (folder / name).write_text(f'#!/bin/sh\nexec {words} "$@"\n')
        (folder / name).chmod(0o700)
    return f"{folder}{os.pathsep}{os.environ.get('PATH', os.defpath)}"


def _remove(path: str, options: argparse.Namespace) -> None:
    if options.recursive and os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path)
    elif os.path.lexists(path) or not options.force:
        os.unlink(path)


def _transfer(name: str, source: str, target: str, options: argparse.Namespace) -> None:
    if name == "ln":
        if options.force and os.path.lexists(target):
            os.unlink(target)
        if options.recursive:  # To `ln`, -r means relative.
            source = os.path.relpath(source, os.path.dirname(target) or os.curdir)
        (os.symlink if options.symbolic else os.link)(source, target)
    elif options.no_dereference and os.path.lexists(target):
        return
    elif name == "mv":
        (os.replace if os.path.isdir(target) else shutil.move)(source, target)
    elif options.recursive and os.path.isdir(source):
        shutil.copytree(source, target, symlinks=True, dirs_exist_ok=True)
    else:
        shutil.copy(source, target)


def _run(name: str, paths: Sequence[str], options: argparse.Namespace) -> None:
    if name == "rm":
        for path in paths:
            _remove(path, options)
        return
    if name == "mkdir":
        view = View(Store(settings.OVERLAY.get() or ""))
        for path in paths:
            Path(path).mkdir(parents=options.parents, exist_ok=options.parents)
            view.make_real_folder(view.find(path).path)
        return
    *sources, last = [*paths, options.folder] if options.folder else [*paths, "."][: max(len(paths), 2)]
    is_link = name == "ln" and options.no_dereference and os.path.islink(last)
    is_into = os.path.isdir(last) and not options.no_folder and not is_link
    for source in sources:
        target = os.path.join(last, os.path.basename(source.rstrip("/"))) if is_into else last
        _transfer(name, source, target, options)


def main() -> None:
    name, *words = sys.argv[1:]
    # A wrapper script may have turned the trial run off for this command.
    if not Store(settings.OVERLAY.get() or "").is_active():
        folders = [each for each in os.get_exec_path() if "localneuron-overlay-" not in each]
        os.execv(shutil.which(name, path=os.pathsep.join(folders)) or f"/bin/{name}", [name, *words])
    parser = argparse.ArgumentParser(
        prog=f"{name} (in a run that computes no values)", add_help=False, allow_abbrev=False
    )
    for option, flags in _SWITCHES.items():
        parser.add_argument(*flags, dest=option, action="store_true")
    parser.add_argument("-t", "--target-directory", dest="folder")
    parser.add_argument("-m", "--mode")
    parser.add_argument("paths", nargs="*")
    options = parser.parse_known_intermixed_args(words)[0]
    try:
        _run(name, options.paths, options)
    except OSError as error:
        sys.exit(f"{name}: {error}")
