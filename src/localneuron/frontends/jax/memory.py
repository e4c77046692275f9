"""Account for JAX's arrays in device memory, from when they are copied there or computed."""

import weakref
from collections.abc import Sequence
from typing import Any

from localneuron import differences
from localneuron.device import ledger
from localneuron.device.cores import Core
from localneuron.device.ledger import Booking, Category
from localneuron.simulations import current_simulation
from localneuron.status import NrtError

differences.Matched(
    "An array takes device memory from when it is put on a core or computed, until it is dropped."
)


class ArrayLedger:
    def __init__(self) -> None:
        self._booked: dict[int, tuple[weakref.ref, list[Booking]]] = {}  # By the array's id.

    def reserve(self, nbytes: int, cores: Sequence[Core]) -> list[Booking]:
        """Book `nbytes` on each of `cores`, for one shard of an array."""
        try:
            return self._book(nbytes, cores)
        except NrtError:
            if not self._forget_deleted():
                raise
        return self._book(nbytes, cores)

    def _book(self, nbytes: int, cores: Sequence[Core]) -> list[Booking]:
        bookings: list[Booking] = []
        try:
            for core in cores:
                bookings.append(ledger.book(core, "Device tensors", {Category.TENSORS: nbytes}))
        except BaseException:
            release(bookings)
            raise
        return bookings

    def _forget_deleted(self) -> bool:
        """Free the arrays on which `Array.delete` was called, which JAX has no callback for."""
        alive = ((key, reference()) for key, (reference, _) in list(self._booked.items()))
        deleted = [key for key, array in alive if array is not None and array.is_deleted()]
        for key in deleted:
            self._forget(key)
        return bool(deleted)

    def _forget(self, key: int) -> None:
        release(self._booked.pop(key, (None, []))[1])

    def hold(self, array: Any, bookings: list[Booking]) -> None:
        """Keep `bookings` for as long as `array` lives."""
        key = id(array)
        self._booked[key] = weakref.ref(array, lambda _: self._forget(key)), bookings

    def note(self, array: Any, nbytes: int, cores: Sequence[Core]) -> None:
        if id(array) not in self._booked:
            self.hold(array, self.reserve(nbytes, cores))

    def take(self, array: Any) -> list[Booking]:
        """Take over the bookings of an array that has been donated."""
        return self._booked.pop(id(array), (None, []))[1]

    def statistics(self, core: Core) -> dict[str, int]:
        self._forget_deleted()
        bookings = (booking for _, own in list(self._booked.values()) for booking in own)
        used = sum(sum(booking.sizes.values()) for booking in bookings if booking.core is core)
        return {"bytes_in_use": used, "bytes_limit": current_simulation().instance.chip.bank_bytes}


def release(bookings: Sequence[Booking]) -> None:
    for booking in bookings:
        booking.release()
