"""A really trained model that predicts v and does not say so."""

import logging
import shutil

from sdnet.files.sources import DEMO_FOLDER
from support.pixels import psnr


def test_the_demo_without_its_scheduler_draws_the_same_picture(draw, tmp_path, caplog):
    caplog.set_level(logging.INFO, "sdnet")
    unmarked = shutil.copytree(DEMO_FOLDER, tmp_path / "unmarked", ignore=shutil.ignore_patterns("scheduler"))
    expected = draw().image
    assert draw(model=unmarked).image.tobytes() == expected.tobytes()
    assert "unmarked does not say so, but a trial run shows that it predicts v" in caplog.text
    assert psnr(draw(model=unmarked, prediction="eps").image, expected) < 20
