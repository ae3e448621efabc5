"""A real device that says it is not the host's processor. A worker gets it with `settings=AS_CARD`."""

from dataclasses import replace

import numpy as np

from sdnet_kernels import devices
from sdnet_kernels.backend import DeviceStream

AS_CARD = {"backend": "support.as_card:open_backend"}


class HostStream(DeviceStream):
    """Does at once what a card would queue, so that the engine's way of running ahead is tested without one."""

    def __init__(self, backend):
        self._backend = backend

    def array(self, values):
        return np.array(values)

    def copy_of(self, tensor):
        return self._backend.read(tensor).astype(np.float32)

    def write(self, tensor, array):
        self._backend.write(tensor, np.ascontiguousarray(array))

    def submit(self, work):
        seconds = self._backend.timed(work)
        return lambda: seconds

    def start_reading(self, tensors, pixels=()):
        arrays = self._backend.read_results(tensors, pixels)
        return lambda: arrays


def open_backend(spec, threads):
    backend = devices.open_backend(spec, threads)
    backend.device = replace(backend.device, is_cpu=False)
    backend.stream = backend.stream or HostStream(backend)
    return backend
