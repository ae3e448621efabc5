"""A real GPU that is offered only the phone variants. A worker gets it with `settings=AS_PHONE`."""

from dataclasses import replace

from sdnet_kernels import devices

AS_PHONE = {"backend": "support.as_phone:open_backend"}


def open_backend(spec, threads):
    backend = devices.open_backend(spec, threads)
    backend.runtime.traits = replace(backend.runtime.traits, kind="phone", local_bytes=32768, max_group=128)
    return backend
