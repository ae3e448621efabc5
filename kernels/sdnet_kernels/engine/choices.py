"""Which variants may run a task, and in what order, going by the records and the user's overrides."""

from __future__ import annotations

from sdnet_kernels.backend import Backend, Task, Variant
from sdnet_kernels.engine.pacing import VariantFailed
from sdnet_kernels.engine.records import Records
from sdnet_kernels.engine.tasks import describe, kind_of, record_key
from sdnet_kernels.observer import Observer
from sdnet_proto.errors import DeviceError
from sdnet_proto.reports import LoadOptions


class NoVariant(DeviceError):
    """Every way to run a task in this type is barred."""


def override(task: Task, module: str, options: LoadOptions) -> tuple[str, str, str]:
    """The flag that governs the task, its mode in the module, and the family of variants that `on` means."""
    kind = kind_of(task)
    if kind == "attention":
        flag, modes, family = "--flash-attn", options.flash_attention, "fused"
    elif kind.startswith("conv"):
        flag, modes, family = "--conv-direct", options.conv_direct, "direct"
    else:
        return "", "auto", ""
    return flag, modes.get(module, modes.get(module.rstrip("0123456789"), modes.get("", "auto"))), family


class Choices:
    def __init__(self, backend: Backend, records: Records, observer: Observer) -> None:
        self._backend, self._records, self._observer = backend, records, observer
        # An exception is cheap to meet again and may pass with the driver's mood, so it is not kept on disk.
        self._failures: dict[tuple[str, Task], str] = {}
        self._suspects: set[str] = set()

    def bar(self, name: str, reason: str, dtype: str = "") -> None:
        """For one type, or for all."""
        self._records.put("barred", f"{name} {dtype}".strip(), reason)
        self._records.sync()
        scope = f" in {dtype}" if dtype else ""
        self._observer.decision(f"the kernel {name} is barred{scope} on this device: it {reason}", warning=True)

    def note_failure(self, failure: VariantFailed) -> None:
        name = failure.variant.name
        self._failures[name, failure.task] = failure.reason
        text = f"the kernel {name} is passed over: on {describe(failure.task)} it {failure.reason}"
        self._observer.decision(text, warning=name not in self._suspects)
        self._suspects.add(name)

    def _objection(self, variant: Variant, task: Task) -> str | None:
        name, get = variant.name, self._records.get
        barred = get("barred", name) or get("barred", f"{name} {task.precision.activations}")
        return barred or self._failures.get((name, task))

    def allowed(self, task: Task) -> list[Variant]:
        """Best first."""
        offered = self._backend.variants(task)
        usable = [variant for variant in offered if not self._objection(variant, task)]
        if not usable:
            reasons = "".join(f"; {variant.name} {self._objection(variant, task)}" for variant in offered)
            raise NoVariant(
                f"{self._backend.device.name} has no working kernel for {describe(task)} in "
                f"{task.precision.activations}{reasons}. Place the module on another device, or update the driver. "
                f"To try the barred kernels again, delete {self._records.path}"
            )
        order = (self._records.get("task", record_key(task)) or {}).get("order", [])
        rank = {name: place for place, name in enumerate(order)}
        return sorted(usable, key=lambda variant: (variant.name in self._suspects, rank.get(variant.name, len(order))))

    def ranking(self, options: LoadOptions, task: Task, module: str) -> list[Variant]:
        allowed = self.allowed(task)
        _, mode, family = override(task, module, options)
        wanted = [variant for variant in allowed if mode == "auto" or (variant.family == family) == (mode == "on")]
        return wanted or allowed

    def reason(self, options: LoadOptions, task: Task, module: str, variant: Variant) -> str:
        flag, mode, family = override(task, module, options)
        if mode != "auto":
            obeyed = (variant.family == family) == (mode == "on")
            return f"{flag} is {mode}" if obeyed else f"no kernel here can follow {flag} {mode}"
        record = self._records.get("task", record_key(task)) or {}
        if variant.name != self.allowed(task)[0].name:
            return "the preferred kernel needs too much memory"
        if times := record.get("seconds"):
            return "checked; " + ", ".join(f"{name} {seconds * 1000:.3g} ms" for name, seconds in times.items())
        return f"not timed; it won on {record['like']}" if "like" in record else "not timed; the default here"
