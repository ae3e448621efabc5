"""Tuning the allocator of a process that passes tensors along."""

from sdnet_proto.sizes import MIB


def keep_frame_memory() -> None:
    """Spare each frame the page faults of fresh memory, which are slow in a virtual machine.

    glibc gives large blocks back to the system at once, until it has seen a larger one freed. Others ignore this.
    """
    bytes(8 * MIB)
