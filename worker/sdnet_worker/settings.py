"""A worker's settings. This module imports little, so that the device process can start early."""

from __future__ import annotations

from dataclasses import dataclass

from sdnet_proto.sizes import GIB

CACHE_SIZE = 20 * GIB
KEEP_WARM_SECONDS = 600
MAX_KEEP_WARM_SECONDS = 10**9


@dataclass(frozen=True)
class WorkerSettings:
    device: str = "auto"
    name: str | None = None  # by default the host's name and the kind of device
    host: str | None = None  # by default SDNET_INTERFACE, or else every interface
    port: int | None = None  # by default the first free one from DEFAULT_PORT
    threads: int | None = None
    max_memory: int | None = None
    max_alloc: int | None = None
    duty: float = 1.0
    max_temperature: float | None = 42.0  # of the battery, in degrees Celsius
    cache_dir: str | None = None
    cache_size: int | None = None  # by default CACHE_SIZE, but on a phone it follows the free space
    keep_warm_seconds: float = KEEP_WARM_SECONDS  # how long a model stays once its coordinators have left
    stall_seconds: float = 180  # without a finished submission, after which the device is taken to hang
    silent_seconds: float | None = 20  # after which a coordinator is taken for gone
    announce: bool = True
    backend: str = "sdnet_kernels.devices:open_backend"  # called with the device and the threads
    is_tab: bool = False  # the device is in a browser elsewhere, which keeps to `duty` by itself
