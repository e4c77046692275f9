"""The runtime's return codes, and the error that carries one."""

from enum import IntEnum
from typing import Any

from localneuron.errors import DeviceError, Source


class Status(IntEnum):
    """`NRT_STATUS`, without the `NRT_` prefix."""

    SUCCESS = 0
    FAILURE = 1
    INVALID = 2
    INVALID_HANDLE = 3
    RESOURCE = 4
    TIMEOUT = 5
    HW_ERROR = 6
    QUEUE_FULL = 7
    LOAD_NOT_ENOUGH_NC = 9
    UNSUPPORTED_NEFF_VERSION = 10
    UNINITIALIZED = 13
    CLOSED = 14
    EXEC_BAD_INPUT = 1002
    EXEC_COMPLETED_WITH_NUM_ERR = 1003
    EXEC_COMPLETED_WITH_ERR = 1004
    EXEC_NC_BUSY = 1005
    OOB = 1006
    EXEC_HW_ERR_COLLECTIVES = 1200
    EXEC_HW_ERR_HBM_UE = 1201
    EXEC_HW_ERR_NC_UE = 1202
    EXEC_HW_ERR_DMA_ABORT = 1203

    # Documented by releases after 2.24.
    FAIL_HOST_MEM_ALLOC = 11
    QUEUE_EMPTY = 15
    EXEC_UNIT_UNRECOVERABLE = 101
    COLL_PENDING = 1100
    EXEC_SW_NQ_OVERFLOW = 1204
    EXEC_HW_ERR_REPAIRABLE_HBM_UE = 1205
    NETWORK_PROXY_FAILURE = 1206

    @property
    def c_name(self) -> str:
        """The name in the C headers."""
        return "NRT_EXEC_OOB" if self is Status.OOB else f"NRT_{self.name}"


class NrtError(DeviceError):
    """A call that the Neuron runtime would fail with `status`."""

    def __init__(
        self, status: Status, text: str, *, cause: str = "", fix: str = "", source: Source | None = None
    ) -> None:
        super().__init__(text, cause=cause, fix=fix, source=source)
        self.status = Status(status)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.status, str(self)), self.__dict__
