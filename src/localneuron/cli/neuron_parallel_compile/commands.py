"""What each `--command` does."""

from argparse import Namespace
from pathlib import Path

from localneuron import differences, settings
from localneuron.cli.neuron_parallel_compile import analysis, compiling, trial_run
from localneuron.cli.neuron_parallel_compile.compiling import log
from localneuron.compiler.cache import maintenance, options
from localneuron.compiler.cache.entry import HLO, Entry
from localneuron.compiler.cache.log import cache_log, console
from localneuron.compiler.cache.maintenance import State
from localneuron.host import executables
from localneuron.host.executables import ExecutableCache

differences.Harmless(
    "`neuron_parallel_compile` has one worker for each CPU, and never empties its work folder."
)
differences.Harmless(
    "`NEURON_PARALLEL_COMPILE_MAX_RETRIES` has no effect outside `neuron_parallel_compile`. It retries a "
    "compile that ran out of the host's memory, and a refusal is the same each time.",
    "manual",
)


def run(args: Namespace) -> int:
    console.is_stdout, console.level = True, args.log_level
    # A bad setting should not wait for the end of the trial run.
    location = options.current().location
    for setting in settings.MAX_RETRIES, settings.IGNORE_SCRIPT_ERROR, settings.DUMP_RESULTS:
        setting.get()
    if args.command in ("collect-and-compile", "collect", "analyze"):
        return _with_trial_run(args)
    cache_log.info("Compile cache path: %s", location)
    match args.command:
        case "compile":
            return compiling.compile_all(_waiting(location), args)
        case "scan" | "scan-with-failed":
            _scan(location, with_failed=args.command == "scan-with-failed")
        case "clear-locks":
            maintenance.clear_locks(location)
            log.info("Cleanup locks done.")
        case "clear-neffs":
            maintenance.clear_neffs(location)
            executables.clear(location)
            log.info("Cleanup neffs done.")
        case "clean":
            maintenance.clean(location)
            executables.clear(location)
            log.info("Cleanup done.")
    return 0


def _with_trial_run(args: Namespace) -> int:
    with trial_run.work_folder(args.parallel_compile_workdir) as folder:
        entries = trial_run.collect(args.script, Path(folder), for_analysis=args.command == "analyze")
        if entries is None:
            return 1
        if args.command == "analyze":
            analysis.write_report(entries, Path(args.analyze_output), args.analyze_verbosity == 1)
            return 0
    return 0 if args.command == "collect" else compiling.compile_all(entries, args)


def _waiting(location: str) -> list[Entry]:
    """List the entries to compile, and finished ones for which a trial run requested a host executable."""
    states, host_cache = maintenance.scan(location), ExecutableCache.of(location)
    requested = host_cache.build_requests() if host_cache else {}
    failed = states[State.FAILED] if options.current().retry_failed_compilation else []
    return states[State.TODO] + failed + [entry for entry in states[State.DONE] if entry.key in requested]


def _scan(location: str, with_failed: bool) -> None:
    """Log the cache's entries by state. `with_failed` counts failed entries among those to do."""
    states = maintenance.scan(location)
    if with_failed:
        states[State.TODO] += states[State.FAILED]
    lines = (
        f"\n{state}[{len(entries)}]: {[entry.path(HLO) for entry in entries]}"
        for state, entries in states.items()
    )
    log.info("cache scan for %s:%s", location, "".join(lines))
