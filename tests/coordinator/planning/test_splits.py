"""The choice among one device, streaming, halves, layers, tokens and whole pictures, on invented clusters."""

from dataclasses import replace
from itertools import accumulate, pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sdnet.planning.balancing import TokenBalancer
from sdnet.planning.device import MemoryFit
from sdnet.planning.forecast import Forecaster
from sdnet.planning.groups import check_method
from sdnet.planning.parts import cut
from sdnet.planning.place import worker_combinations
from sdnet.planning.search import SplitPreferences, plan, replan
from sdnet.planning.splits import LAYERS, PICTURES, TOKENS, ModuleSplit, in_flight, method_of
from sdnet_proto.errors import Flag, SdnetError
from sdnet_proto.sizes import GIB
from support.invented import MBIT, device, transformer, workload

KLEIN, Z_IMAGE = transformer(side=1024), transformer("z-image", "q8_0")
Z_BYTES = 6.5e9


def phones(count, tflops=0.5, *, mbit=1000, hub=1000, **others):
    traits = {"hub_bytes_per_second": hub * MBIT, "streams_from_storage": True, **others}
    return [device(name, tflops, mbit=mbit, **traits) for name in "abcdefgh"[:count]]


def named(names):
    return {"unet": tuple((name,) for name in names)}


def holding(devices, split):
    """As after a picture by these layers."""
    ranges = dict(zip(split, pairwise(accumulate(split.shares, initial=0)), strict=True))
    return [
        replace(
            each,
            held_blocks={"unet": frozenset(range(*own))},
            missing_bytes={"unet": Z_BYTES * (1 - (own[1] - own[0]) / 34)},
        )
        for each in devices
        for own in [ranges.get(each.name, (0, 0))]
    ]


CASES = {
    "a cable carries tokens": (KLEIN, phones(2), TOKENS, 2),
    "to as many as the coordinator's link serves": (replace(KLEIN, may_round=False), phones(6), TOKENS, 4),
    "which is more of slower ones": (KLEIN, phones(4, 0.1), TOKENS, 4),
    "a slow link does not": (KLEIN, phones(2, mbit=20), "", 1),
    "nor a shared channel": (KLEIN, phones(4, 2, hub=100), "", 1),
    "cards outrun a cable": (KLEIN, phones(2, 100), "", 1),
    "one slow link is left out": (KLEIN, [*phones(2), device("far", 0.6, mbit=10)], TOKENS, 2),
    "a worker that is kept from tokens takes none": (
        KLEIN,
        [*phones(2), device("resting", 0.4, exchanges=False)],
        TOKENS,
        2,
    ),
    "slow ones pool their memory, though streaming adds little": (Z_IMAGE, phones(3, 0.05, gib=2.6), LAYERS, 3),
    "halves need no exchange": (transformer(guided=True), phones(2, mbit=50), "guidance", 2),
    "small devices pool their memory": (Z_IMAGE, phones(3, 2, gib=2.5), LAYERS, 3),
    "but no more than it takes": (Z_IMAGE, phones(6, 2, gib=3.6), LAYERS, 2),
    "a batch goes by whole pictures": (transformer(pictures=8), phones(4, mbit=100), PICTURES, 4),
    "or by layers, where it must": (replace(Z_IMAGE, pictures=16), phones(4, 2, gib=2), LAYERS, 4),
}


@pytest.mark.parametrize("case", CASES)
def test_the_method_and_the_number_of_workers(case):
    asked, devices, method, count = CASES[case]
    workers = plan(asked, devices).placement["unet"]
    assert (method_of(workers), len(workers)) == (method, count)


def test_named_workers_all_take_part_and_two_that_hold_the_model_take_halves():
    def chosen(asked, devices, method=None):
        preferences = SplitPreferences({"unet": method} if method else {})
        return plan(asked, devices, named(each.name for each in devices), preferences).placement["unet"]

    assert chosen(transformer(guided=True), phones(2, 0.01)) == chosen(workload(), phones(2)) == ("a", "b")
    assert chosen(workload(), phones(2, 5, gib=1.2)).method == LAYERS
    assert tuple(chosen(workload(), phones(3)[::-1])) == ("c", "b", "a")
    assert chosen(KLEIN, phones(3)).method == chosen(Z_IMAGE, phones(2, gib=2), TOKENS).method == TOKENS
    assert chosen(KLEIN, phones(3, mbit=20)).method == chosen(KLEIN, phones(3), LAYERS).method == LAYERS


@pytest.mark.parametrize(("pictures", "halves"), [(1, {0, 1}), (2, {0, 1}), (8, {None})])
def test_guidance_halves_go_apart_only_where_other_pictures_would_leave_layers_idle(pictures, halves):
    asked = replace(workload(), pictures=pictures)
    placement = plan(asked, phones(2), named("ab"), SplitPreferences({"unet": LAYERS})).placement
    [(phase, _)] = asked.runs_of("unet")
    assert {part.half for part in cut(phase, placement)} == halves


def test_a_method_that_cannot_be_is_refused_with_those_that_can():
    with pytest.raises(SdnetError, match=r"not a transformer; use --split guidance or layers or auto"):
        check_method(workload(), TOKENS)
    with pytest.raises(SdnetError, match=r"--cfg-scale 1; use --split layers or tokens or auto") as caught:
        check_method(KLEIN, "guidance")
    problem = caught.value.problem
    assert (problem.field, problem.remedy) == ("split", "use layers or tokens or auto")
    assert [part for part in problem.cause if "--" in str(part)] == [Flag("split"), Flag("cfg_scale")]


def test_shares_follow_speed_and_memory():
    tokens = plan(KLEIN, [device("fast", 0.4), device("slow", 0.2)]).placement["unet"]
    assert tokens.shares[tokens.index("fast")] / 64 == pytest.approx(2 / 3, abs=0.03)

    def layers(gib):
        devices = [device("a", 2, gib=gib), device("b", 1, gib=8)]
        chosen = plan(replace(Z_IMAGE, pictures=50), devices, named("ab"), SplitPreferences({"unet": LAYERS}))
        assert not any("unet streams" in reason for reason in chosen.reasons)
        return chosen.placement["unet"].shares[0] / 34

    assert layers(8) == pytest.approx(2 / 3, abs=0.08) and 0.22 < layers(2) < 0.33


def test_layers_stay_where_they_are_for_a_small_gain():
    devices, batch = phones(3, 2, gib=3), replace(Z_IMAGE, pictures=1000)
    before = ModuleSplit("cab", LAYERS, (12, 11, 11))
    drifted = [replace(devices[0], share=0.93), *devices[1:]]
    assert plan(batch, holding(drifted, before)).placement["unet"] == before
    hot = [replace(devices[0], share=0.4), *devices[1:]]
    assert plan(batch, holding(hot, before)).placement["unet"].shares[1] < 9


def test_a_worker_that_says_that_it_would_stream_gets_fewer_blocks():
    devices = phones(3, 2, gib=3)
    first = plan(Z_IMAGE, devices, named("abc"))
    [(phase, _)] = Z_IMAGE.runs_of("unet")
    key = cut(phase, first.placement)[0].key
    told = [replace(devices[0], fits={key: MemoryFit(2 * GIB, GIB, streamed_bytes=GIB // 2)}), *devices[1:]]
    second = plan(Z_IMAGE, told, named("abc"))
    assert second.placement["unet"].shares[0] < first.placement["unet"].shares[0]
    assert not any("unet streams" in reason for reason in second.reasons)


def test_a_text_encoder_is_cut_for_a_farm_that_has_room_for_no_whole_one():
    small = phones(3, 20, gib=1.2)
    assert (
        method_of(
            plan(replace(KLEIN, pictures=50, steady_state=True), [device("card", 40, gib=2.6), *small]).placement[
                "clip"
            ]
        )
        == LAYERS
    )


def test_reasons_give_the_parts_and_the_other_methods():
    reasons = "\n".join(plan(Z_IMAGE, phones(3, 2, gib=2.5)).reasons)
    assert "by layers, since none of them holds its" in reasons and "a has blocks 1-" in reasons
    assert "by tokens (a has 50% of the tokens" in "\n".join(plan(KLEIN, phones(2)).reasons)
    assert "unet by tokens on a+b: it would take" in "\n".join(plan(KLEIN, phones(2, mbit=20)).reasons)


def test_layers_multiply_the_rate_of_a_batch_and_not_the_speed_of_a_picture():
    def gain(asked):
        forecast, split = Forecaster(asked, phones(2, mbit=200)), ModuleSplit("ab", LAYERS, (13, 12))
        one, two = ({"clip": ("a",), "unet": workers, "vae": ModuleSplit(workers)} for workers in (("a",), split))
        return forecast(one).stages["sampling"] / forecast(two).stages["sampling"]

    assert gain(transformer()) < 1 and 1.8 < gain(transformer(pictures=8)) < 2
    assert 1.15 < gain(transformer(guided=True)) < 4 / 3


@pytest.mark.parametrize(("pictures", "at_once"), [(1, 1), (3, 3), (8, 4), (9, 3), (1000, 4)])
def test_a_batch_by_layers_ends_with_a_full_round(pictures, at_once):
    placement = {"unet": ModuleSplit("ab", LAYERS), "vae": ModuleSplit("ab")}
    flying = in_flight(transformer(pictures=pictures), placement)
    assert [each["vae"] for each in flying] == [("ab"[n % 2],) for n in range(at_once)]


def test_a_batch_by_layers_takes_five_workers_where_a_sixth_would_slow_it():
    traits = [(0.2, 1, 20), (0.2, 1, 100), (0.25, 2, 20), *[(0.05, 1, 20)] * 3]
    cluster = [
        device(name, tflops, gib=gib, mbit=mbit, hub_bytes_per_second=1000 * MBIT)
        for name, (tflops, gib, mbit) in zip("abcdef", traits, strict=True)
    ]
    denoiser = plan(transformer(pictures=6, guided=True), cluster).placement["unet"]
    assert (method_of(denoiser), len(denoiser)) == (LAYERS, 5)


def test_a_small_worker_still_takes_layers_of_a_batch_beside_four_large_ones():
    cluster = [device(name, 0.05, gib=1 if name == "e" else 8, mbit=20) for name in "abcde"]
    denoiser = plan(transformer(pictures=6), cluster).placement["unet"]
    assert (method_of(denoiser), len(denoiser)) == (LAYERS, 5)


class TestAfterALoss:
    OLD = ModuleSplit(("a", "gone", "c"), LAYERS, (12, 11, 11))

    def moved(self, devices, old=OLD, asked=Z_IMAGE):
        placement = {"clip": ("a",), "unet": old, "vae": ("a",)}
        return replan(asked.after(1), devices, placement, "gone", "same", {}).placement["unet"]

    def test_a_spare_takes_the_lost_layers(self):
        assert self.moved(holding(phones(3, 2, gib=2.5, kernels="same"), self.OLD)) == ModuleSplit(
            "abc", LAYERS, (12, 11, 11)
        )

    @pytest.mark.parametrize("gib", [4, 2.5])
    def test_the_rest_divide_them_and_stream_if_they_must(self, gib):
        a, _, c = holding(phones(3, 2, gib=gib), self.OLD)
        moved = self.moved([a, c])
        assert tuple(moved) == ("a", "c") and moved.shares[0] >= 12 and moved.shares[1] >= 11

    def test_the_rest_divide_the_tokens(self):
        a, _, c = phones(3)
        moved = self.moved([a, c], ModuleSplit(self.OLD, TOKENS), KLEIN)
        assert moved == ModuleSplit("ac", TOKENS, (32, 32), transfer=moved.transfer)


class TestBalancing:
    EVEN = ModuleSplit("ab", TOKENS, (32, 32))

    def test_a_hot_phone_gets_fewer_tokens_at_once(self):
        assert TokenBalancer().better(self.EVEN, [10, 20], 20.5, 3, True).shares == (43, 21)

    def test_a_small_difference_must_show_twice_and_noise_never_counts(self):
        balancer = TokenBalancer()
        assert [balancer.better(self.EVEN, [10, 12.5], 13, 3, True) for _ in range(2)] == [
            None,
            ModuleSplit("ab", TOKENS, (36, 28)),
        ]
        assert not any(balancer.better(self.EVEN, [10, 10.8], 11, 30, True) for _ in range(5))

    def test_a_change_must_pay_for_itself(self):
        assert TokenBalancer().better(self.EVEN, [0.1, 0.2], 0.21, 3, True) is None

    def test_a_link_that_costs_more_than_it_brings_ends_a_split_that_nobody_asked_for(self):
        assert TokenBalancer().better(self.EVEN, [11, 10], 40, 3, True) == ("b",)
        assert TokenBalancer().better(self.EVEN, [11, 10], 40, 3, False) is None


def test_a_pin_that_cannot_be_satisfied_is_seen_at_once():
    names = tuple(map(str, range(15)))
    assert not worker_combinations((names,) * 16) and len(set(worker_combinations((names,) * 15, 1)[0])) == 15


devices = st.builds(
    device,
    st.just(""),
    st.sampled_from([0.05, 0.2, 0.25, 1, 5]),
    gib=st.sampled_from([1, 2, 8]),
    mbit=st.sampled_from([20, 100, 1000]),
    hub_bytes_per_second=st.just(1000 * MBIT),
    streams_from_storage=st.booleans(),
)


@settings(max_examples=40)
@given(st.lists(devices, min_size=2, max_size=6), st.sampled_from([1, 1, 6]), st.booleans())
def test_another_device_never_slows_a_transformer(cluster, pictures, guided):
    cluster = [replace(each, name=f"w{index}") for index, each in enumerate(cluster)]
    asked = transformer(pictures=pictures, guided=guided)
    before, after = plan(asked, cluster[:-1]), plan(asked, cluster)
    assert after.seconds <= 1.05 * before.seconds
    assert plan(asked, cluster[::-1]).placement == after.placement
