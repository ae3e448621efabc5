"""Gives each IP-Adapter its pictures and its strength, from the lists that the options hold."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import cycle, islice
from typing import Any, NamedTuple

from sdnet.options import values
from sdnet.options.fields import OptionError
from sdnet.options.parts import MAX_IP_ADAPTERS, MAX_REFERENCES, FileName, PictureSource, listed_numbers
from sdnet.options.values import number, whole
from sdnet_proto.errors import Flag


def read_strengths(value: Any) -> tuple[float, ...]:
    """Those of the IP-Adapters. One that is left out is 1."""
    return values.read_several(number(-10, 10), MAX_IP_ADAPTERS, 1.0, value) or (1.0,)


def read_counts(value: Any) -> tuple[int, ...]:
    return values.read_several(whole(1, MAX_REFERENCES), MAX_IP_ADAPTERS, None, listed_numbers(value))


class IpAdapterUse(NamedTuple):
    model: FileName
    images: tuple[PictureSource, ...]
    strength: float


def ip_adapter_uses(
    models: Sequence[FileName], images: Sequence[PictureSource], counts: Sequence[int], strengths: Sequence[float]
) -> tuple[IpAdapterUse, ...]:
    """Without `counts`, a lone adapter has every picture, a lone picture serves every adapter, or they pair up."""
    adapter, image = Flag("ip_adapter"), Flag("ip_adapter_image")
    if not models and not images:
        return ()
    if not models or not images:
        raise OptionError(adapter, " and ", image, " go together", remedy="give both")
    if len(strengths) not in (1, len(models)):
        cause = (f"there are {len(models)} of ", adapter, f" but {len(strengths)} of ", Flag("ip_adapter_strength"))
        raise OptionError(*cause, field="ip_adapter_strength", remedy="give one for each")
    if len(models) == 1:
        counts = [len(images)]
    elif len(images) == 1:
        images, counts = [*images] * len(models), [1] * len(models)
    elif not counts:
        counts = [1] * len(models)
    if len(counts) != len(models) or sum(counts) != len(images):
        raise OptionError(
            *(f"it is unclear which of the {len(images)} of ", image, " go with each ", adapter),
            field=image.name,
            remedy="give each adapter one picture",
            usage="put each adapter's pictures after it, or say how many each has, as in --ip-adapter-counts 2,1",
        )
    waiting = iter(images)
    own = [tuple(islice(waiting, count)) for count in counts]
    return tuple(map(IpAdapterUse, models, own, cycle(strengths)))
