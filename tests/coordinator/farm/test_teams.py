from hypothesis import given
from hypothesis import strategies as st

from sdnet.farm.teams import form_teams, pinned_placements
from support.invented import demand, device

MODULES = ("clip", "unet", "vae")


def members(team):
    return {name for seats in team.placement.values() for name in seats}


def test_workers_that_hold_the_model_draw_alone():
    fast, slow = form_teams(demand(), [device("fast", 10), device("slow", 1)])
    assert (members(fast), members(slow)) == ({"fast"}, {"slow"})
    assert 8 < slow.seconds / fast.seconds < 10


def test_small_workers_split_the_model_between_them():
    devices = [device("desk", 10), device("a", 20, gib=1.9), device("b", 20, gib=0.8)]
    teams = {team.lead: team for team in form_teams(demand(calls=4), devices)}
    assert members(teams["desk"]) == {"desk"}
    assert teams["a"].placement["unet"] == ("a",) and members(teams["a"]) == {"a", "b"}
    alone = [form_teams(demand(calls=4), [each])[0] for each in devices[1:]]
    assert 1 / teams["a"].seconds > sum(1 / team.seconds for team in alone)


def test_a_worker_that_fits_nothing_is_used_only_as_the_last_resort():
    watch = device("watch", 1, gib=0.001)
    assert [team.lead for team in form_teams(demand(), [watch, device("desk", 1)])] == ["desk"]
    assert [team.lead for team in form_teams(demand(), [watch])] == ["watch"]


@given(st.lists(st.tuples(st.sampled_from([0.3, 1, 10]), st.sampled_from([0.5, 1.2, 1.9, 8])), min_size=1, max_size=6))
def test_teams_are_apart_and_never_worse_than_their_members(kinds):
    devices = [device(f"w{i}", tflops, gib=gib) for i, (tflops, gib) in enumerate(kinds)]
    teams = form_teams(demand(calls=4), devices)
    names = [name for team in teams for name in members(team)]
    assert len(names) == len(set(names))
    apart = sum(1 / form_teams(demand(calls=4), [each])[0].seconds for each in devices)
    assert sum(1 / team.seconds for team in teams) >= 0.999 * apart


def test_pins_leave_one_team_for_each_seat_of_the_unet():
    def teams(**pins):
        return ["".join("+".join(p[m]) for m in MODULES) for p in pinned_placements(MODULES, "abc", pins)]

    assert teams() == ["aaa", "bbb", "ccc"]
    assert teams(vae=(("c",),)) == ["aac", "bbc", "ccc"]
    assert teams(**dict.fromkeys(MODULES, (("a", "b"),))) == ["aaa", "bbb"]
    assert teams(unet=(("a", "b"), ("a", "b"))) == ["aa+ba"]
