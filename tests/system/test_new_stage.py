"""A new stage takes one file."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from PIL import Image, ImageOps

import sdnet

STAGE = """
from dataclasses import replace

from PIL import ImageOps

from sdnet.pipeline.task import Stage


class Frame(Stage):
    order = 65

    @classmethod
    def add_to(cls, task, models):
        if "framed" not in task.options.prompt:
            return task
        return replace(task, size=tuple(side + 16 for side in task.size)).with_stage(cls())

    def run(self, run):
        run.image = ImageOps.expand(run.image, 8, "red")
"""


def test_a_stage_in_a_new_file_runs_between_decoding_and_upscaling(tmp_path):
    package = shutil.copytree(Path(sdnet.__file__).parent, tmp_path / "copy" / "sdnet")
    (package / "pipeline" / "stages" / "frame.py").write_text(STAGE)
    (tmp_path / "jobs.txt").write_text("a framed house\na house\n")
    paths = os.pathsep.join([str(package.parent), os.environ.get("PYTHONPATH", "")])
    settings = "-m demo -W 64 -H 64 --steps 1 --upscale-model Nearest --place opencl"
    command = [sys.executable, "-m", "sdnet", "farm", "jobs.txt", "-o", "out", *settings.split()]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": paths}, check=True)

    framed, plain = map(Image.open, sorted((tmp_path / "out").glob("0*.png")))
    assert (framed.size, plain.size) == ((160, 160), (128, 128))
    assert framed.crop((0, 0, 160, 16)).getcolors() == [(160 * 16, (255, 0, 0))]
    assert len(ImageOps.crop(framed, 16).getcolors(1 << 16)) > 1
