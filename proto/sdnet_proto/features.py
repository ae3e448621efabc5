"""What a worker supports and a graph needs, so that the protocol can grow without a new version."""

from __future__ import annotations

from collections.abc import Collection

from sdnet_proto import weights
from sdnet_proto.graph import WIRE_OPS

RESUMES = "resumes"  # calls, uploads and the heartbeat can go on over a new connection
FORECASTS = "forecasts"  # it says what memory some graphs would take, without being sent their weights
CACHES = "caches"  # it lists and frees its cached weights by model
KEYS = "keys"  # it holds several keys, and shares them with its coordinators
EXCHANGES = frozenset({"op:Send", "op:Receive"})  # what a share of the tokens needs

# What a worker that lists no operation supports. This is a record of installed workers, so it never changes.
FIRST_RELEASE = frozenset(
    f"{kind}:{name}"
    for kind, names in {
        "op": "Input Conv2d LayerNorm GroupNorm Attention Activation Geglu Affine Slice Upsample Repeat Add Shift "
        "Scale Concat",
        "activation": "silu gelu quick_gelu relu tanh",
        "weight": "stored random reshape transpose rows scale inverse_norm add multiply matmul kron concat",
        "dtype": "f32 f16 bf16 f8e4m3 f8e5m2",
    }.items()
    for name in names.split()
)


def of_graphs() -> frozenset[str]:
    """All that a graph of this release can need."""
    return frozenset(
        [
            *(feature for kind in WIRE_OPS.values() for feature in kind.features()),
            *(f"weight:{kind}" for kind in weights.KINDS),
            *(f"dtype:{dtype}" for dtype in weights.DTYPES),
        ]
    )


def supported(listed: Collection[str]) -> frozenset[str]:
    """From the list in a worker's description."""
    return frozenset(listed) if "op:Input" in listed else FIRST_RELEASE.union(listed)


def upgrade_advice(lacking: Collection[str]) -> str:
    """Follows a worker's name."""
    return f"lacks {', '.join(sorted(lacking))}; upgrade sdnet on that worker"
