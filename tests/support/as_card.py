"""A real device that says it is not the host's processor. A worker gets it with `settings=AS_CARD`."""

from dataclasses import replace

from sdnet_kernels import devices

AS_CARD = {"backend": "support.as_card:open_backend"}


def open_backend(spec, threads):
    backend = devices.open_backend(spec, threads)
    backend.device = replace(backend.device, is_cpu=False)
    return backend
