"""How long a step takes in the splits whose transfers overlap their computing: by tokens and by patches."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from sdnet.planning.call_time import TimedPart, time_call
from sdnet.planning.cost import cost_of_share
from sdnet.planning.device import CALL_SECONDS, DeviceProfile, relay_seconds
from sdnet.planning.parts import BlockRange, TokenShare
from sdnet.planning.patch_parallel import patches_of
from sdnet.planning.sequence_parallel import ExchangeRound, tokens_of
from sdnet.runs import Phase, graph_of
from sdnet_proto.wire import FRAME_BYTES

# Of one value, as measured on one EPYC core. A worker's service does this beside the device's work.
PACK_SECONDS, UNPACK_SECONDS = 3.5e-9, 1.8e-9


def _on_own_cores(device: DeviceProfile, packing_seconds: float) -> float:
    """Return the time that packing takes from computing, which it does only where both use the same cores."""
    return packing_seconds / len(device.cores) if device.cores else 0.0


def by_tokens(parts: Sequence[TimedPart], whole_seconds: Sequence[float]) -> float:
    """Return the time of a sequence-parallel call. `whole_seconds` is what each worker would take alone.

    A round ends when the slowest worker has computed it, and has made keys and values of what the others sent.
    """
    devices = [each.device for each in parts]
    pieces = [each.part.piece for each in parts if isinstance(each.part.piece, TokenShare)]
    chunks = pieces[0].chunks
    packs = parts[0].part.eight_bit
    rounds = tokens_of(graph_of(parts[0].part.runs[0].blueprint), pieces[0].sends_inputs).rounds
    shares = [piece.shares[piece.number] / sum(piece.shares) for piece in pieces]
    flops = sum(each.flops + each.repeated_flops for each in rounds)

    def bytes_sent(each: ExchangeRound) -> list[float]:
        packed = each.packable_elements * packs
        sizes = (packed + (each.elements - packed) * device.item_bytes for device in devices)
        return [share * size for share, size in zip(shares, sizes, strict=True)]

    elements = sum(each.elements for each in rounds)
    packed = sum(each.packable_elements for each in rounds) * packs
    flop_seconds = []  # for each worker, the time of a divided FLOP and of a repeated one
    for part, share, alone in zip(parts, shares, whole_seconds, strict=True):
        device = part.device
        own = part.seconds + device.load_seconds(elements * device.item_bytes)
        own += _on_own_cores(device, packed * (share * PACK_SECONDS + (1 - share) * UNPACK_SECONDS))
        crowding = device.crowding(devices)
        flop_seconds.append((own * crowding / flops, alone * crowding / flops))
    delay = CALL_SECONDS + sum(sorted(device.round_trip_seconds for device in devices)[-2:]) / 2

    def round_seconds(each: ExchangeRound, repeated_flops: int) -> float:
        """The round runs from its own first work to the end of the work on what it receives."""
        sent = [size / chunks for size in bytes_sent(each)]
        travelling = relay_seconds(devices, [sum(sent) - own for own in sent], sent)
        # The coordinator passes a frame on only when it is whole.
        latency = delay + max(
            device.transfer_seconds(min(own, FRAME_BYTES)) for device, own in zip(devices, sent, strict=True)
        )
        values = packs * each.packable_elements / chunks
        lead = each.lead_flops * max(divided for divided, _ in flop_seconds) / chunks
        ends = [each.flops * divided for divided, _ in flop_seconds]
        packed_at = left_at = unpacked_at = 0.0  # Each of these stages takes one chunk at a time.
        for chunk in range(chunks if each.elements else 0):
            packed_at = max(packed_at, (chunk + 1) * lead) + values * max(shares) * PACK_SECONDS
            left_at = max(left_at, packed_at) + travelling
            unpacked_at = max(unpacked_at, left_at + latency) + values * (1 - min(shares)) * UNPACK_SECONDS
            repeats = (repeated_flops * repeated / chunks for _, repeated in flop_seconds)
            ends = [max(end, unpacked_at) + repeat for end, repeat in zip(ends, repeats, strict=True)]
        return max(ends)

    following = [*(each.repeated_flops for each in rounds[1:]), 0]
    timed = {pair: round_seconds(*pair) for pair in set(zip(rounds, following, strict=True))}  # blocks are alike
    cost = parts[0].costs[0]
    overhead = max(device.call_seconds(cost.input_bytes + cost.output_bytes) for device in devices)
    return sum(timed[pair] for pair in zip(rounds, following, strict=True)) + overhead


def by_patches(parts: Sequence[TimedPart], phase: Phase) -> float:
    """Return the mean time of a call in PipeFusion, over the exact steps and the others."""
    packing = [0.0] * len(parts)
    if parts[0].part.eight_bit:
        costs = (part.costs[0] for part in parts)
        packing = [cost.given_elements * PACK_SECONDS + cost.taken_elements * UNPACK_SECONDS for cost in costs]
        parts = [_with_packed_cuts(part) for part in parts]
    exact = time_call(parts, 1)[0] + sum(packing)
    devices = [each.device for each in parts]
    taken, given, stages = [], [], []
    for part in parts:
        device = part.device
        cost = part.costs[0]
        taken.append(cost.input_bytes * (not cost.taken_elements) + cost.taken_elements * device.item_bytes)
        given.append(cost.output_bytes + cost.given_elements * device.item_bytes)
        stages.append(_stale_seconds(part, phase) + device.load_seconds(taken[-1] + given[-1]))

    # A patch cannot begin a step before it has ended the last, so its way through all workers may set the pace.
    hops = (device.transfer_seconds(size + other) for device, size, other in zip(devices, taken, given, strict=True))
    way = (sum(stages) + sum(packing) + sum(hops)) / phase.patches + sum(device.call_seconds(0) for device in devices)
    busiest = max(
        max((seconds + _on_own_cores(device, packs)) * device.crowding(devices), packs)
        for device, seconds, packs in zip(devices, stages, packing, strict=True)
    )
    period = max(busiest, relay_seconds(devices, taken, given), way)
    stale_calls = min(phase.stale_calls, phase.calls - 1)
    filling = (way - period / phase.patches) * bool(stale_calls)
    return ((phase.calls - stale_calls) * exact + stale_calls * period + max(filling, 0)) / max(phase.calls, 1)


def _with_packed_cuts(part: TimedPart) -> TimedPart:
    """Fewer bytes travel, but the device still reads and writes the values in its own type."""
    cost = part.costs[0]
    device = part.device
    taken = cost.taken_elements // device.item_bytes
    given = cost.given_elements // device.item_bytes
    spared_bytes = (cost.taken_elements + cost.given_elements - taken - given) * device.item_bytes
    fewer = replace(cost, taken_elements=taken, given_elements=given)
    return part._replace(costs=[fewer], seconds=part.seconds + device.load_seconds(spared_bytes))


def _stale_seconds(part: TimedPart, phase: Phase) -> float:
    """Each patch reads the worker's weights, and copies all of its keys and values together."""
    piece = part.part.piece
    assert isinstance(piece, BlockRange)
    cost = part.costs[0]
    kept = patches_of(graph_of(phase.runs[0].blueprint)).state_elements(piece.start, piece.stop)
    work = cost_of_share(cost, 1, phase.patches).work
    work = work._replace(elements=work.elements + 2 * kept * phase.patches)
    compute_seconds = part.device.compute_seconds
    return part.seconds + compute_seconds(cost) * (part.device.by_rates(work) / part.device.by_rates(cost.work) - 1)
