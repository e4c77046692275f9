"""Device errors that also have the built-in type that torch-xla raises, so that scripts can catch them."""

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
