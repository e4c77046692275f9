"""The monitors, the profiler, nccom-test, NeuronPerf and the placement check."""

from localneuron.tools.compatibility.behaviours import DEPARTURE, INFERRED, MANUAL

NOT_BUILT = [
    (
        "Neuron's TensorBoard plugin, TensorBoard's capture button, and `nrt_sys_trace_*`",
        "Absent. TensorBoard's own profile plugin reads the profiler's files.",
    ),
    ("Reading an NTFF or a system profile of the real SDK", "An error that says so."),
    ("NeuronPerf on a GPU", "`NotImplementedError`."),
    ("sysfs: power, host memory, `reset` and `poll()`", "The files exist, and never change."),
]

BEHAVIOURS = {
    "Tools": [
        ("Utilisation is predicted device time over the host's period, and at most 100%.", DEPARTURE),
        ("Latency percentiles are of each core's last 960 executions in the period.", INFERRED),
        ("A process that has ended is reported once more, with its last executions.", DEPARTURE),
        ("A group that is not yet due is given again, with `repeated` set.", INFERRED),
        ("A process's host memory is its resident size here, all under `application_memory`.", INFERRED),
        ("The exporter and the profile's server listen on loopback unless given `--address`.", DEPARTURE),
        ("sysfs is in the state folder once `localneuron sysfs` has run, and lags a little.", DEPARTURE),
        ("A graph's profile has rows for each fused stage, and not for each instruction.", DEPARTURE),
        ("`summary-json` is an object of summaries by name, and percentages are fractions.", INFERRED),
        ("`inspect --capture-system-profiles` and `--capture-device-profiles` turn those off.", MANUAL),
        ("`nccom-test` and `capture` compute every node's ranks here, and contact no host.", DEPARTURE),
        ("`nccom-test` prints `time:avg(us)`, and a GB of 10^9 bytes, as the newer samples do.", MANUAL),
        ("Its `-s` names statistics, or else hosts. Every statistic is the one predicted time.", INFERRED),
        (
            "`nccom-test -r 2` runs on Trn2 with a warning, although a job of two workers is refused.",
            INFERRED,
        ),
        ("NeuronPerf runs at most as many copies as the host has CPUs, or two, and predicts all.", DEPARTURE),
        ("If its caller holds cores, NeuronPerf warns and runs the copies as threads.", DEPARTURE),
        ("Performance level 0 is `--auto-cast=none`, and the others are the compiler's default.", INFERRED),
        (
            "`neuron-gatherinfo.py --modeldata` takes every file, and `--filter` is a list of patterns.",
            INFERRED,
        ),
        ("On Trn1 a container gets 1, 4, 8 or 16 devices, and elsewhere any contiguous ones.", MANUAL),
        ("Those sets are aligned, more cores than a device's follow them, and so does Trn2.", INFERRED),
    ]
}

NO_EFFECT = [
    ("`neuron-profile view --db-endpoint`, `--db-org`", "There is no InfluxDB."),
    ("`--enable-dge-notifs`, `--enable-memory-tracker`", "DMA rows and the scratchpad are always shown."),
    ("`--show-perfetto-flows`", "A profile holds no dependencies."),
    ("`profiler.profile`: `port`, `target`, `traced_only`", "It captures in its own process, and all of it."),
    ("`xp.trace`: `num_tracing_attempts` and the tracer levels", "There is one attempt, and one level."),
    ("`nccom-test --non-interactive`", "There is no animation."),
]
