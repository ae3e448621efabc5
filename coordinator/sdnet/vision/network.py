"""An ONNX file, opened with ONNX Runtime."""

from __future__ import annotations

import os
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from sdnet.context import active_context
from sdnet.files.errors import ModelError, quoted
from sdnet.files.onnx_format import with_free_size
from sdnet_proto.errors import SdnetError

_FLOAT_TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16}
_FATAL_ONLY = 4  # ONNX Runtime's log level. Its errors are raised too.


class NothingFound(SdnetError):
    """A detector found no face or no person, where one is needed."""


class Network:
    """A network that takes one array of floats. It may be run from several threads."""

    def __init__(self, path: str | os.PathLike[str], what: str, *, any_size: bool = False) -> None:
        """`what` is the network that is expected, for messages, as in "a depth model".

        `any_size` disregards the size of picture that the file declares. It suits only a network of convolutions.
        """
        self.name = os.path.basename(path)
        self._what = what
        self._session = _open_session(os.fspath(path), what, any_size)
        inputs = self._session.get_inputs()
        if len(inputs) != 1 or inputs[0].type not in _FLOAT_TYPES or not (any_size or len(inputs[0].shape) == 4):
            raise self.refusal("it does not take one picture")
        self._input = inputs[0]
        # None stands for a dimension that is free.
        self.input_shape: tuple[int | None, ...] = _shape(self._input)
        self.output_shapes: dict[str, tuple[int | None, ...]] = {
            output.name: _shape(output) for output in self._session.get_outputs()
        }
        self.metadata: dict[str, str] = self._session.get_modelmeta().custom_metadata_map

    def run(self, x: np.ndarray) -> dict[str, np.ndarray]:
        """Return the outputs by name, in the file's order, with those of floats in f32."""
        feed = {self._input.name: np.ascontiguousarray(x, _FLOAT_TYPES[self._input.type])}
        from onnxruntime import RunOptions

        settings = RunOptions()
        cancellation = active_context().cancellation
        try:
            with cancellation.attached(partial(setattr, settings, "terminate", True)):
                outputs = self._session.run(None, feed, settings)
        except Exception as problem:  # ONNX Runtime's errors have no common base
            cancellation.check()
            raise self.refusal(f"running it failed with {quoted(str(problem))}") from None
        widened = (each.astype(np.float32) if each.dtype == np.float16 else each for each in outputs)
        return dict(zip(self.output_shapes, widened, strict=True))

    def refusal(self, why: str) -> ModelError:
        return ModelError(f"{self.name} is not {self._what}: {why}")


def _shape(value: Any) -> tuple[int | None, ...]:
    return tuple(length if isinstance(length, int) and length > 0 else None for length in value.shape)


def _open_session(path: str, what: str, any_size: bool) -> Any:
    try:
        import onnxruntime
    except ImportError:
        raise SdnetError(
            f"{what} needs ONNX Runtime, which is not installed",
            remedy="run `pip install '.[vision]'` in sdnet's folder, or in Termux `pkg install python-onnxruntime`",
        ) from None
    settings = onnxruntime.SessionOptions()
    settings.log_severity_level = _FATAL_ONLY
    # A server keeps its detectors for good, and a CPU worker shares the cores. So an idle one holds no memory or core.
    settings.enable_cpu_mem_arena = False
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    name = os.path.basename(path)
    try:
        model = with_free_size(Path(path).read_bytes()) if any_size else path
        return onnxruntime.InferenceSession(model, settings, providers=["CPUExecutionProvider"])
    except Exception as problem:
        why = quoted(str(problem).rpartition("failed:")[2].replace(path, name).strip())
        raise ModelError(
            f"{name} cannot be opened as an ONNX file: {why}", remedy=f"give {what} in ONNX, or download it again"
        ) from None
