"""How the engine tells its owner what it is doing, and lets the owner slow or stop it."""

import numpy as np


class Observer:
    """Every method is called on the engine's thread, and by default does nothing."""

    def progress(self, stage: str, done: int, total: int) -> None:
        """`stage` is "probe" (counting shapes) or "load" (counting bytes)."""

    def decision(self, text: str, warning: bool = False) -> None:
        """An automatic choice, with its reason."""

    def attempt(self, variant: str | None, seconds: float = 0) -> None:
        """The variant is about to be compiled or run, and hangs if it takes longer. None says that it came back."""

    def pace(self, busy_seconds: float) -> None:
        """A submission has finished and the device is idle. Sleep here, or raise Cancelled."""

    def send(self, name: str, values: np.ndarray) -> None:
        """An output that leaves during the run. It comes again if the engine has to begin the run again."""
