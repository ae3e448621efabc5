"""The survey tells one shared medium from cables, by what it measures on real workers."""

import pytest

from support import netns
from support.links import surveyed
from support.trials import in_namespaces

MEGABITS = 60


@pytest.mark.skipif(not netns.available(), reason="needs root and network namespaces")
def test_workers_on_one_medium_share_its_rate_and_those_on_cables_do_not():
    links = [netns.channel(MEGABITS)] * 2 + [netns.cable(MEGABITS)]
    everyone, lone = in_namespaces("support.links", surveyed.__name__, links, mtu=netns.JUMBO)
    assert [device["shares_medium"] for device in everyone] == [True, True, False]
    assert [device["shares_medium"] for device in lone] == [True, False]
    # The emulated medium cannot carry more than its rate, which two separate links together would.
    assert everyone[0]["hub"] == everyone[1]["hub"] < 1.1 * MEGABITS
    assert lone[0]["hub"] == lone[0]["link"]
