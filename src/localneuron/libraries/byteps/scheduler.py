"""The scheduler, which connects the roles, gives tensors their keys and ends the job."""

from typing import Any

from localneuron import differences
from localneuron.libraries.byteps import tensors
from localneuron.libraries.byteps.job import Job, invalid
from localneuron.libraries.byteps.logs import listed, log
from localneuron.libraries.byteps.net import addresses, security
from localneuron.libraries.byteps.net.loop import Loop
from localneuron.libraries.byteps.net.membership import Hub, Member
from localneuron.libraries.byteps.net.wire import MalformedError
from localneuron.libraries.byteps.tensors import MOST_PARTS
from localneuron.settings import byteps

differences.Harmless(
    "Unlike in BytePS, the scheduler matches tensors by name, and sums are made in rank order.",
    "real library",
)


class Scheduler:
    def __init__(self, loop: Loop, job: Job) -> None:
        self._job, self._registry, self._stalls = job, tensors.TensorRegistry(), tensors.StallDetector()
        self._listening: dict[int, dict[str, Any]] = {}
        self._left: set[int] = set()
        self.has_ended = False
        hosts = (byteps.BYTEPS_ORDERED_HOSTS.get() or "").replace(",", " ").split()
        self._hosts = [addresses.resolve(_without_port(h), byteps.BYTEPS_ORDERED_HOSTS) for h in hosts]
        self._address = "0.0.0.0" if byteps.DMLC_KUBERNETES.get() else addresses.scheduler_address(job)
        self._hub = Hub(
            loop,
            "the scheduler",
            security.job_secret(self._address),
            {"worker": job.workers, "server": job.servers},
            job.terms(),
            {
                "listening": self._on_listening,
                "reserve": self._on_reserve,
                "declare": self._on_declare,
                "stalled": self._on_stalled,
                "abandoned": self._on_abandoned,
                "disputed": self._on_disputed,
                "leave": self._on_leave,
            },
            self._number_servers,
        )

    def start(self) -> None:
        endpoint = addresses.endpoint(self._address, self._job.port)
        self._hub.listen(endpoint, f"Check {byteps.DMLC_ROOT_URI.name} and {byteps.DMLC_ROOT_PORT.name}")
        log.info("Listening on %s", endpoint)
        for setting in (byteps.DMLC_RDMA, byteps.DMLC_UCX):
            if setting.get() not in (None, "0"):
                log.warning("%s has no effect: tensors travel over TCP", setting.name)

    def fail(self, text: str) -> None:
        self._hub.fail(text)
        self._hub.notify_late_joiners()

    def close(self) -> None:
        """Do nothing: it holds only sockets, which the loop closes."""

    def _number_servers(self) -> None:
        is_mixed = self._hub.agreed(byteps.BYTEPS_MIXED_MODE.name) == "1"
        if is_mixed and self._hosts:
            raise invalid(byteps.BYTEPS_ORDERED_HOSTS, "mixed mode has an order of its own")
        shared = {worker.address for worker in self._hub.members("worker")} if is_mixed else set()
        servers = self._hub.members("server")
        for server in servers:
            if self._hosts and server.address not in self._hosts:
                raise invalid(byteps.BYTEPS_ORDERED_HOSTS, f"it leaves out the server on {server.address}")
        servers.sort(
            key=lambda s: (self._hosts.index(s.address) if self._hosts else s.address in shared, s.address)
        )
        partition_bytes = int(self._hub.agreed(byteps.BYTEPS_PARTITION_BYTES.name))
        for number, server in enumerate(servers):
            server.number = number
            self._hub.send(server, "listen", number=number, partition_bytes=partition_bytes)
            for worker in self._left:
                self._hub.send(server, "left", worker=worker)

    def _on_listening(self, server: Member, **where: Any) -> None:
        self._listening[server.number] = where
        if len(self._listening) == self._job.servers:
            log.info("All %d workers and %d servers have joined", self._job.workers, self._job.servers)
            self._hub.send_all("worker", "servers", servers=[w for _, w in sorted(self._listening.items())])
            self._end_if_done()

    def _on_reserve(self, worker: Member, name: str) -> None:
        self._registry.reserve(name)

    def _on_declare(self, worker: Member, name: str, form: str, rank: str) -> None:
        self._registry.check(name, form, rank)
        self._hub.send(worker, "declared", name=name, number=self._registry.reserve(name))

    def _name_of(self, key: int) -> str:
        if key // MOST_PARTS >= len(self._registry.names):
            raise MalformedError(f"no tensor has the key {key}")
        return self._registry.names[key // MOST_PARTS]

    def _on_stalled(self, server: Member, key: int, workers: list[int], seconds: float) -> None:
        text = self._stalls.warning(self._name_of(key), listed([f"worker {w}" for w in workers]), seconds)
        log.warning("%s", text)
        self._hub.send_all("worker", "warn", text=text)

    def _on_abandoned(self, server: Member, key: int, worker: int) -> None:
        raise tensors.abandoned(self._name_of(key), f"worker {worker}")

    def _on_disputed(self, server: Member, key: int, how: str) -> None:
        raise tensors.disputed(self._name_of(key), how)

    def _on_leave(self, worker: Member) -> None:
        self._left.add(worker.number)
        if self._hub.is_complete:
            self._hub.send_all("server", "left", worker=worker.number)
        self._end_if_done()

    def _end_if_done(self) -> None:
        if len(self._left) == self._job.workers and len(self._listening) == self._job.servers:
            self._hub.end()
            self.has_ended = True


def _without_port(host: str) -> str:
    return host.partition(":")[0] if host.count(":") == 1 else host
