"""Run the user's script with graph extraction on."""

import os
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from localneuron import overlay, settings
from localneuron.cli.neuron_parallel_compile.compiling import log
from localneuron.compiler.cache.entry import HLO, Entry
from localneuron.device.instance import home_folder
from localneuron.errors import HostError
from localneuron.files import make_folder
from localneuron.frontends import trial

_GRACE_SECONDS = 10


def work_folder(parent: str | None) -> tempfile.TemporaryDirectory[str]:
    """Make a temporary folder inside `parent`, so that whatever else `parent` holds is safe."""
    within = make_folder(os.path.abspath(parent)) if parent else None
    try:
        return tempfile.TemporaryDirectory(prefix="parallel-compile-", dir=within, ignore_cleanup_errors=True)
    except OSError as error:
        raise HostError(
            f"Cannot create a folder in {parent or 'the temporary folder'}",
            cause=str(error.strerror),
            fix="Name a writable one with --parallel_compile_workdir.",
        ) from None


def collect(command: Sequence[str], folder: Path, for_analysis: bool) -> list[Entry] | None:
    """Run the script, and return the cache entries of its graphs, or None if it failed."""
    report = folder / "graphs.jsonl"
    variables = {
        settings.EXTRACT_GRAPHS_ONLY.name: "1",
        settings.PARALLEL_COMPILE.name: "1",
        settings.TRIAL_REPORT.name: str(report),
        settings.ANALYSIS_FOLDER.name: str(folder / "graphs"),
    }
    if not for_analysis:
        del variables[settings.ANALYSIS_FOLDER.name]
    log.info(
        "Running trial run (add option to terminate trial run early; its outputs are zeros, so ignore them)"
    )
    log.info("Running cmd: %s", list(command))
    with overlay.protect(command, [folder, home_folder()]) as protected:
        status = _run(protected.command, variables)
    if status:
        log.error("There was an error in the training script.")
        if not settings.IGNORE_SCRIPT_ERROR.get():
            text = (
                "[localneuron] It ended with status %d. Every result of a trial run is zero, which code that "
                "depends on values may not expect. To compile the graphs collected so far, set %s=1."
            )
            log.error(text, status, settings.IGNORE_SCRIPT_ERROR.name)
            return None
    entries = trial.reported(report)
    log.info("New graph list from script %d: %s", len(entries), [entry.path(HLO) for entry in entries])
    return entries


def _run(command: Sequence[str], variables: Mapping[str, str]) -> int:
    try:
        script = subprocess.Popen(command, env={**os.environ, **variables}, stderr=subprocess.STDOUT)
    except OSError as error:
        fix = "Give a program and its arguments as separate words, as in: python train.py"
        raise HostError(f"Cannot run {command[0]!r}", cause=str(error.strerror), fix=fix) from None
    try:
        return script.wait()
    finally:
        script.terminate()
        try:
            script.wait(_GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            script.kill()
