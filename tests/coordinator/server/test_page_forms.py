"""Nothing that was typed or painted on the page is lost: not by an action, a second tab or an upgrade."""

import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect

from support.pixels import psnr
from support.server import Server

# The page of release f0e39ad wrote this form and these uploads, and drew picture.png from them.
RELEASED = Path(__file__).parents[2] / "releases/f0e39ad-page"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("page-home")
    shutil.copytree(RELEASED / "uploads", home / "uploads")
    return home


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("alice smith")
    (root / "Lora").mkdir()
    shutil.copy(RELEASED / "ink.safetensors", root / "Lora")
    return root


@pytest.fixture(scope="module")
def server(home, models):
    flags = ("--models-dir", models, "--place", "cpu", "--type", "f32", "-t", 1, "--steps", 2)
    with Server(*flags, env={"SDNET_HOME": str(home)}) as running:
        yield running


def open_released_form(user):
    user.page.evaluate("form => localStorage['sdnet.form.2'] = form", (RELEASED / "form.json").read_text())
    user.page.reload()
    expect_released_form(user)


def expect_released_form(user):
    expect(user.field("Prompt")).to_have_value("a red house by a lake")
    expect(user("#start .size")).to_have_text("96×64, masked")
    expect(user("#control .name")).to_have_text("lines.png")


def test_the_form_that_f0e39ad_saved_opens_whole_and_draws_the_same_picture(user):
    open_released_form(user)
    user.page.reload()
    expect_released_form(user)
    expect(user("#start .thumbnail img")).to_have_js_property("naturalWidth", 96)
    assert psnr(user.draw()[0], RELEASED / "picture.png") > 45
