"""How the engine tells its owner what it is doing, and lets the owner slow or stop it."""

import numpy as np


class Observer:
    """Every method is called on the engine's thread, and by default does nothing."""

    rests = False  # it sleeps in `pace` to keep a duty cycle, so no work may be queued ahead

    def progress(self, stage: str, done: int, total: int) -> None:
        """`stage` is "probe" (counting shapes) or "load" (counting bytes)."""

    def decision(self, text: str, warning: bool = False) -> None:
        """Reports an automatic choice, with its reason."""

    def attempt(self, variant: str | None, seconds: float = 0) -> None:
        """Reports that the variant is about to be compiled or run. It has hung if it takes longer than `seconds`.

        A variant of None says that the last attempt has ended.
        """

    def pace(self, busy_seconds: float) -> None:
        """Reports that a submission has finished. If the owner `rests`, the device is idle.

        The owner may sleep here, or raise Cancelled.
        """

    def send(self, name: str, values: np.ndarray) -> None:
        """Hands over an output that leaves during the run. It comes again if the engine has to restart the run."""
