import pytest

from support.browser import chromium, visit


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture
def user(request, browser, server):
    """At the page of the module's own `server`."""
    with visit(browser, server, getattr(request, "param", "desktop")) as visitor:
        yield visitor
