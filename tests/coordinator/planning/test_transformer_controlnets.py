"""Where a full-size Z-Image's ControlNet is put. Its residuals are large: about 230 KB for each token in f32."""

import pytest

from sdnet.planning.residuals import check_residuals
from sdnet.planning.search import plan
from sdnet_proto.errors import SdnetError
from support.invented import device, transformer


def where(chosen):
    return ["+".join(chosen.placement[module]) for module in ("unet", "controlnet1")]


def test_it_leaves_the_denoiser_only_for_memory():
    workload = transformer("z-image", controlnets=1, side=1024)
    assert where(plan(workload, [device(name, 50, gib=24) for name in "ab"])) == ["a", "a"]
    assert where(plan(workload, [device(name, 1, gib=5) for name in "ab"])) == ["a", "b"]


def test_residuals_that_no_run_may_carry_are_never_planned_and_are_refused():
    workload = transformer("z-image", controlnets=1, side=1600)
    devices = [device(name, 0.01, gib=8, mbit=100_000) for name in "ab"]
    chosen = plan(workload, devices)
    assert where(chosen) == ["a", "a"] and any("on b it would not fit" in reason for reason in chosen.reasons)
    check_residuals(workload, chosen.placement)
    with pytest.raises(
        SdnetError, match="the limit between two workers is 2,048 MiB; put them on the denoiser's worker"
    ):
        check_residuals(workload, {**chosen.placement, "controlnet1": ("b",)})
