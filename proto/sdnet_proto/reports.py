"""What a coordinator may ask of a device, and what the device says of itself."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class DeviceInfo:
    kind: str  # a name in device_kinds.py
    index: int
    name: str
    driver: str
    memory_bytes: int
    max_alloc_bytes: int
    shares_host_memory: bool
    dtypes: tuple[str, ...]  # the types it computes in, narrowest first; the last is f32
    is_cpu: bool = False  # the host's processor, whether through torch or an OpenCL driver
    vendor_id: int = 0  # as on the PCI bus, where the driver says
    # It tells one card under two drivers from twin cards. Only the device's own machine needs it.
    pci_address: str = field(default="", compare=False, metadata={"is_sent": False})

    @property
    def spec(self) -> str:
        """As --device and --place take it, such as `opencl:1`."""
        return f"{self.kind}:{self.index}"

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> DeviceInfo:
        """Read what `dataclasses.asdict` gave, after it has been through JSON."""
        return cls(**{**fields, "dtypes": tuple(fields["dtypes"])})


@dataclass(frozen=True)
class LoadOptions:
    dtype: str = "auto"
    # By module, with "" for all others: "on", "off" or "auto".
    conv_direct: Mapping[str, str] = field(default_factory=dict)
    flash_attention: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class LoadReport:
    dtype: str
    weight_bytes: int  # resident
    working_bytes: int
    streamed_bytes: int  # weights read again at every run
    measures: tuple[str, ...]  # what was done to make the graph fit, in words


@dataclass(frozen=True)
class MemoryReport:
    budget_bytes: int  # the most that may be held now, counting what is held
    held_bytes: int
    peak_bytes: int  # measured by the back end
    predicted_peak_bytes: int
    largest_buffer_bytes: int


@dataclass(frozen=True)
class Speed:
    """Measured on the device in its preferred type, and remembered."""

    dtype: str
    conv_flops: float  # a second, for 3x3 convolutions
    linear_flops: float
    attention_flops: float
    bytes_per_second: float  # read plus written, by operations that are not products
    launch_seconds: float  # the least that an operation takes
    load_bytes_per_second: float  # weights, from the host to the device
    # The rest are at a transformer's widths, and are 0 if they have not been measured. A product takes the time of its
    # FLOPs, plus that of one pass over its weights, however few rows it has.
    wide_flops: float = 0  # with float weights
    wide_weights_per_second: float = 0
    quantised_flops: float = 0  # with a quantised matrix and an exact input
    quantised_weights_per_second: float = 0
    rounded_flops: float = 0  # with a coarse matrix, whose input may be rounded to 8 bits
    rounded_weights_per_second: float = 0
    wide_attention_flops: float = 0  # with heads of 128

    def at_duty(self, duty: float) -> Speed:
        """The speed of a device that computes for only this share of the time."""
        rates = [name for name in vars(self) if name.endswith(("_flops", "_weights_per_second"))]
        slowed = {name: getattr(self, name) * duty for name in (*rates, "bytes_per_second")}
        return replace(self, launch_seconds=self.launch_seconds / duty, **slowed)


@dataclass(frozen=True)
class OpTiming:
    """All the operations of one kind and shape in one run of a graph."""

    description: str
    variant: str
    count: int
    seconds: float
    flops: int
