from hypothesis import given
from hypothesis import strategies as st

from sdnet.scheduler.replicas import form_replicas, pinned_placements
from support.invented import device, transformer, workload

MODULES = ("clip", "unet", "vae")


def members(replica):
    return {name for seats in replica.placement.values() for name in seats}


def test_workers_that_hold_the_model_draw_alone():
    fast, slow = form_replicas(workload(), [device("fast", 10), device("slow", 1)])
    assert (members(fast), members(slow)) == ({"fast"}, {"slow"})
    assert 8 < slow.seconds / fast.seconds < 10


def test_small_workers_split_the_model_between_them():
    devices = [device("desk", 10), device("a", 20, gib=1.9), device("b", 20, gib=0.8)]
    replicas = {replica.lead: replica for replica in form_replicas(workload(calls=4), devices)}
    assert members(replicas["desk"]) == {"desk"}
    assert replicas["a"].placement["unet"].method == "layers" and members(replicas["a"]) == {"a", "b"}
    alone = [form_replicas(workload(calls=4), [each])[0] for each in devices[1:]]
    assert 1 / replicas["a"].seconds > sum(1 / replica.seconds for replica in alone)


def test_as_many_phones_pool_their_memory_as_the_denoiser_needs():
    phones = [device(f"p{n}", 1, gib=1.8, streams_from_storage=True) for n in range(10)]
    replicas = form_replicas(transformer("z-image", "q8_0", side=256), phones)
    assert sum(len(members(replica)) for replica in replicas) == 10
    assert all(len(replica.placement["unet"]) >= 4 and replica.depth > 4 for replica in replicas[:2])


def test_a_worker_that_fits_nothing_is_used_only_as_the_last_resort():
    watch = device("watch", 1, gib=0.001)
    assert [replica.lead for replica in form_replicas(workload(), [watch, device("desk", 1)])] == ["desk"]
    assert [replica.lead for replica in form_replicas(workload(), [watch])] == ["watch"]


@given(st.lists(st.tuples(st.sampled_from([0.3, 1, 10]), st.sampled_from([0.5, 1.2, 1.9, 8])), min_size=1, max_size=6))
def test_replicas_are_apart_and_never_worse_than_their_members(kinds):
    devices = [device(f"w{i}", tflops, gib=gib) for i, (tflops, gib) in enumerate(kinds)]
    replicas = form_replicas(workload(calls=4), devices)
    names = [name for replica in replicas for name in members(replica)]
    assert len(names) == len(set(names))
    apart = sum(1 / form_replicas(workload(calls=4), [each])[0].seconds for each in devices)
    assert sum(1 / replica.seconds for replica in replicas) >= 0.999 * apart


def test_pins_leave_one_replica_for_each_seat_of_the_unet():
    def replicas(**pins):
        return ["".join("+".join(p[m]) for m in MODULES) for p in pinned_placements(workload(), "abc", pins)]

    assert replicas() == ["aaa", "bbb", "ccc"]
    assert replicas(vae=(("c",),)) == ["aac", "bbc", "ccc"]
    assert replicas(**dict.fromkeys(MODULES, (("a", "b"),))) == ["aaa", "bbb"]
    assert replicas(unet=(("a", "b"), ("a", "b"))) == ["aa+ba"]
