"""The arrays that go into and come out of the runs of one step."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from sdnet.cluster.graphs import Step, residual_name
from sdnet.cluster.layout import Part
from sdnet.cluster.workload import Conditioning

Arrays = Mapping[str, np.ndarray]
_HALF_MAX = float(np.finfo(np.float16).max)


def part_inputs(part: Part, shared: Arrays, conditioning: Conditioning, strengths: Sequence[float]) -> Arrays:
    rows = slice(None) if part.half is None else slice(part.half, part.half + 1)
    inputs = {**shared, "text": conditioning.text[rows, :, None]}
    if conditioning.added is not None:
        inputs["added"] = conditioning.added.reshape(len(conditioning.added), 1, 1, -1)[rows]
    for index in part.controlnets:
        inputs[f"hint{index}"] = conditioning.hints[index]
        inputs[f"strength{index}"] = np.full((1, 1, 1, 1), strengths[index], np.float32)
    return inputs


def late_inputs(part: Part, recipe: Step, results: Sequence[tuple[Part, Arrays]]) -> Arrays:
    """The residuals that a UNet waits for, summed here so that its link carries one set."""
    feeding = [(source, outputs) for source, outputs in results if source.feeds(part)]
    late = {}
    for index, shape in enumerate(recipe.late):
        name, terms = residual_name(index), []
        for source, outputs in feeding:
            residual, rows = outputs[name], slice(None)
            if part.half is not None and len(residual) == 2:
                residual = residual[part.half : part.half + 1]
            elif part.half is None and source.half is not None:
                rows = slice(source.half, source.half + 1)
            terms.append((rows, residual))
        if len(terms) == 1 and terms[0][1].shape == shape:
            late[name] = terms[0][1]
            continue
        total = np.zeros(shape, np.float32)
        for rows, residual in terms:
            total[rows] += residual
        half = all(residual.dtype == np.float16 for _, residual in terms) and np.abs(total).max() <= _HALF_MAX
        late[name] = total.astype(np.float16) if half else total
    return late
