"""The device's refusals that torch-xla raises as another of Python's errors, which scripts may catch."""

import pickle

from localneuron.errors import DeviceError


class DeviceAssertionError(DeviceError, AssertionError):
    pass


class DeviceIndexError(DeviceError, IndexError):
    pass


class DeviceNotImplementedError(DeviceError, NotImplementedError):
    pass


class DeviceTypeError(DeviceError, TypeError):
    pass


class DeviceUnpicklingError(DeviceError, pickle.UnpicklingError):
    pass
