"""The variables of BytePS."""

from localneuron.settings.declare import (
    Setting,
    boolean,
    count,
    free_text,
    ignored,
    index_ranges,
    limit,
    one_of,
    optional,
    switch,
)

# The job
MOST_PS_NODES = 4096
DMLC_ROLE = Setting[str | None](
    "DMLC_ROLE", one_of("worker", "server", "scheduler"), "worker, server or scheduler", None, "BytePS role."
)
DMLC_NUM_WORKER = optional("DMLC_NUM_WORKER", 1, MOST_PS_NODES, "The workers of a BytePS job.")
DMLC_NUM_SERVER = count("DMLC_NUM_SERVER", 0, MOST_PS_NODES, 1, "Its servers; 0 suits only a lone worker.")
DMLC_ROOT_URI = free_text("DMLC_PS_ROOT_URI", "an address or host name", "Where the scheduler listens.")
DMLC_ROOT_PORT = optional("DMLC_PS_ROOT_PORT", 1, 65535, "The scheduler's port.")
DMLC_NODE_HOST = free_text(
    "DMLC_NODE_HOST",
    "an address or host name",
    "Where a server listens; unset, on `DMLC_INTERFACE`, else on the address that reaches the scheduler.",
)
DMLC_INTERFACE = free_text("DMLC_INTERFACE", "a network interface", "A server listens on its IPv4 address.")
DMLC_PORT = count("DMLC_PORT", 0, 65535, 0, "A server's port; 0 is any free one.")
DMLC_LOCAL = switch("DMLC_LOCAL", "Use Unix sockets in place of TCP. Set it for every role.")
DMLC_KUBERNETES = switch("DMLC_USE_KUBERNETES", "The scheduler listens on every interface.")
NVIDIA_VISIBLE_DEVICES = free_text(
    "NVIDIA_VISIBLE_DEVICES",
    "a comma-separated list",
    "`bpslaunch` starts a rank for each entry; unset, for each of `NEURON_RT_VISIBLE_CORES`, else one.",
)
BYTEPS_GLOBAL_RANK = optional("BYTEPS_GLOBAL_RANK", 0, 2**31, "Overrides `bps.rank()`.")
BYTEPS_FORCE_DISTRIBUTED = switch("BYTEPS_FORCE_DISTRIBUTED", "Even a lone worker uses the servers.")
BYTEPS_ASYNC = switch("BYTEPS_ENABLE_ASYNC", "Train asynchronously. Set it for workers and servers.")
BYTEPS_SOCKET_PATH = free_text(
    "BYTEPS_SOCKET_PATH", "a folder", "Where a worker's ranks meet; unset, on a socket that has no file."
)
PS_LAUNCH = free_text(
    "LOCALNEURON_PS_LAUNCH", "any text", "Set by `bpslaunch`, so that a worker's ranks find only each other."
)
PS_FINISHED = free_text(
    "LOCALNEURON_PS_FINISHED",
    "a file",
    "Set by `bpslaunch`, which lists there the ranks that have exited with 0.",
)

# Security and faults
PS_SECRET = free_text(
    "LOCALNEURON_PS_SECRET",
    "16 characters or more",
    "What admits a role to a BytePS job. On loopback, a private file of the user's stands in.",
)
PS_INSECURE = switch("LOCALNEURON_PS_INSECURE", "Beyond loopback, do without a secret, and so admit anyone.")
PS_ENCRYPT = Setting[bool | None](
    "LOCALNEURON_PS_ENCRYPT",
    boolean,
    "0 or 1",
    None,
    "A server's tensors travel encrypted. Unset, they do beyond loopback, unless the job is insecure.",
)
PS_JOIN_TIMEOUT = limit("LOCALNEURON_PS_JOIN_TIMEOUT", 30, "End a job whose next role takes longer to come.")
PS_STALL_TIMEOUT = limit("LOCALNEURON_PS_STALL_TIMEOUT", 1800, "End a job in which a tensor waits longer.")
PS_GRACE = limit(
    "LOCALNEURON_PS_GRACE", 10, "A rank that makes no BytePS call this long after a failure gets SIGTERM."
)
PS_HEARTBEAT_INTERVAL = limit("PS_HEARTBEAT_INTERVAL", 1, "The time between heartbeats.")
PS_HEARTBEAT_TIMEOUT = limit("PS_HEARTBEAT_TIMEOUT", 15, "A role that is silent for this long is lost.")

# Tuning
BYTEPS_PARTITION_BYTES = count(
    "BYTEPS_PARTITION_BYTES", 1, 2**31, 4096000, "The largest part, rounded up to local ranks x 4096."
)
BYTEPS_CREDIT = count(
    "BYTEPS_SCHEDULING_CREDIT",
    0,
    2**31,
    0,
    "Send by priority, with this many partitions in flight; 0 is off.",
)
BYTEPS_HASH = Setting(
    "BYTEPS_KEY_HASH_FN",
    one_of("djb2", "sdbm", "naive", "built_in"),
    "djb2, sdbm, naive or built_in",
    "djb2",
    "The hash that places a key on a server. Unset, djb2.",
)
BYTEPS_HASH_COEFFICIENT = count("BYTEPS_BUILT_IN_HASH_COEF", 1, 2**31, 1, "Multiplies the `built_in` hash.")
BYTEPS_MIXED_MODE = switch(
    "BYTEPS_ENABLE_MIXED_MODE", "Favour the servers that share no host with a worker. Set it for workers."
)
BYTEPS_MIXED_BOUND = count("BYTEPS_MIXED_MODE_BOUND", 1, 2**31, 101, "The hash buckets of mixed mode.")
BYTEPS_ORDERED_HOSTS = free_text(
    "BYTEPS_ORDERED_HOSTS", "comma-separated addresses", "The scheduler numbers the servers in this order."
)
BYTEPS_SERVER_THREADS = count(
    "BYTEPS_SERVER_ENGINE_THREAD", 1, 1024, 4, "A server's threads for sums of parts over 64 KiB."
)
BYTEPS_SERVER_SCHEDULE = switch("BYTEPS_SERVER_ENABLE_SCHEDULE", "They take the highest priority first.")
BYTEPS_SERVER_BLOCKING = switch("BYTEPS_SERVER_ENGINE_BLOCKING", "A server sums in its receiving thread.")
BYTEPS_MIN_COMPRESS_BYTES = count(
    "BYTEPS_MIN_COMPRESS_BYTES", 0, 2**62, 65536, "Smaller tensors skip the lossy compressors."
)
BYTEPS_COMPRESSOR_THREADS = count("BYTEPS_THREADPOOL_SIZE", 0, 1024, 0, "A worker's threads to compress on.")
BYTEPS_ZMQ_THREADS = count("BYTEPS_ZMQ_NTHREADS", 1, 256, 4, "ZeroMQ's I/O threads.")
BYTEPS_ZMQ_SOCKETS = count("BYTEPS_ZMQ_MAX_SOCKET", 16, 65535, 1024, "ZeroMQ's sockets: 3 for each server.")
BYTEPS_NUMA = Setting(
    "BYTEPS_NUMA_ON", boolean, "0 or 1", True, "At 0, `bpslaunch` does not pin its ranks to CPUs."
)
BYTEPS_CPUS = Setting[list[tuple[range, ...]] | None](
    "BYTEPS_VISIBLE_CPU_CORES",
    lambda text: [index_ranges(cpus) for cpus in text.split(":")],
    "each rank's CPUs, such as 0-3:4,6",
    None,
    "Pin the ranks to exactly these.",
)
BYTEPS_AVOIDED_CPUS = Setting[tuple[range, ...]](
    "BYTEPS_CPU_BLACKLIST", index_ranges, "CPUs such as 0,4-7", (), "Else keep the ranks off these."
)
BYTEPS_HYPERTHREADS = Setting(
    "BYTEPS_MULTITHREADED_CPU", boolean, "0 or 1", True, "At 0, each hyperthread counts as a core."
)
BYTEPS_QUOTA = optional("BYTEPS_NUMA_DEFAULT_QUOTA", 1, 65536, "Cores for a rank; unset, an equal share.")
BYTEPS_ROOT_QUOTA = optional("BYTEPS_NUMA_ROOT_QUOTA", 1, 65536, "Cores for the last rank; unset, the rest.")

# Debugging
BYTEPS_LOG_LEVEL = Setting(
    "BYTEPS_LOG_LEVEL",
    one_of("TRACE", "DEBUG", "INFO", "WARNING", "ERROR", "FATAL"),
    "TRACE, DEBUG, INFO, WARNING, ERROR or FATAL",
    "WARNING",
    "INFO adds each role's start and end, DEBUG keys and the servers' shares, TRACE every stage.",
)
BYTEPS_LOG_HIDE_TIME = switch("BYTEPS_LOG_HIDE_TIME", "Leave the time out of log lines.")
BYTEPS_SAMPLE_KEY = optional(
    "BYTEPS_DEBUG_SAMPLE_TENSOR", 0, 2**63, "Log this key's first and last values after each stage."
)
PS_VERBOSE = count("PS_VERBOSE", 0, 9, 0, "At 1, log connections; at 2, every message too.")
PS_KEY_LOG = switch("PS_KEY_LOG", "A server logs each push and pull.")
BYTEPS_SERVER_DEBUG = switch("BYTEPS_SERVER_DEBUG", "A server logs the values of one key.")
BYTEPS_SERVER_DEBUG_KEY = count("BYTEPS_SERVER_DEBUG_KEY", 0, 2**63, 0, "That key.")
BYTEPS_TRACE = switch("BYTEPS_TRACE_ON", "Write a Chrome timeline of the transfers.")
BYTEPS_TRACE_START = count("BYTEPS_TRACE_START_STEP", 1, 2**62, 10, "Each tensor's first transfer in it.")
BYTEPS_TRACE_END = count("BYTEPS_TRACE_END_STEP", 2, 2**62, 20, "Each tensor's last transfer in it.")
BYTEPS_TRACE_DIR = Setting(
    "BYTEPS_TRACE_DIR", str, "a folder", "trace", "It goes to `<local rank>/comm.json` here. Unset, `trace`."
)
BYTEPS_TELEMETRY = Setting(
    "BYTEPS_TELEMETRY_ON", boolean, "0 or 1", True, "At 0, `get_pushpull_speed` has no samples."
)
BYTEPS_GDB = switch("BYTEPS_ENABLE_GDB", "`bpslaunch` runs each rank in gdb, for a backtrace of a crash.")

# Accepted, and without effect
DMLC_RDMA = ignored("DMLC_ENABLE_RDMA", "tensors travel over TCP, as the scheduler says once")
DMLC_UCX = ignored("DMLC_ENABLE_UCX", "tensors travel over TCP, as the scheduler says once")
for _name in ("BYTEPS_RDMA_*", "BYTEPS_UCX_*", "BYTEPS_ENABLE_IPC", "BYTEPS_IPC_*"):
    ignored(_name, "there is no RDMA or UCX transport to tune")
for _name in ("DMLC_GROUP_SIZE", "DMLC_NUM_PORTS", "DMLC_LOCKLESS_QUEUE"):
    ignored(_name, "a worker has one ZeroMQ connection to each server")
for _name in ("PS_RESEND", "PS_RESEND_TIMEOUT", "PS_DROP_MSG"):
    ignored(_name, "TCP loses no message, and a broken connection ends the job")
for _name in ("BYTEPS_NCCL_NUM_RINGS", "BYTEPS_NCCL_GROUP_SIZE"):
    ignored(_name, "there is no NCCL")
for _name in ("BYTEPS_PCIE_SWITCH_SIZE", "BYTEPS_REDUCE_ROOTS", "BYTEPS_OMP_THREAD_PER_GPU"):
    ignored(_name, "one thread adds all of a worker's ranks in shared memory, in rank order")
