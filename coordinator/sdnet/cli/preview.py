"""`--preview`: a file that shows the picture while it is drawn."""

from __future__ import annotations

import argparse
import logging
import os
from contextlib import suppress
from pathlib import Path

from sdnet import pictures, values
from sdnet.context import Step
from sdnet.options import MAX_STEPS, OptionError
from sdnet.pictures.writing import check_destination, numbered_names
from sdnet.pipeline.output import InputFiles

log = logging.getLogger(__name__)

DEFAULT_NAME = "preview.png"
_MARK = "An sdnet preview"  # by which the next run knows that the file is not the user's


def _is_preview(path: Path) -> bool:
    with suppress(pictures.PictureError):
        return path.is_file() and pictures.read_metadata(path).parameters == _MARK
    return False


def _default_path(inputs: InputFiles) -> Path:
    names = numbered_names(Path(DEFAULT_NAME))
    path = next(name for name in names if not os.path.lexists(name) or (_is_preview(name) and name not in inputs))
    if path.name != DEFAULT_NAME:
        log.info("%s is kept, and the preview goes to %s", DEFAULT_NAME, path)
    return path


class Preview:
    def __init__(self, args: argparse.Namespace, inputs: InputFiles) -> None:
        named = args.preview_path is not None
        self._path = Path(os.path.expanduser(args.preview_path)) if named else _default_path(inputs)
        check_destination(self._path)
        inputs.refuse("--preview-path", self._path)
        try:
            self._interval = values.whole(1, MAX_STEPS)(args.preview_interval)
        except ValueError as problem:
            raise OptionError(f"--preview-interval {problem}") from None
        if args.preview != "proj":
            log.warning(
                "--preview %s shows the latent's colours, as proj does, so that no worker is held up", args.preview
            )

    def __call__(self, step: Step) -> None:
        if step.done % self._interval == 0 or step.done == step.total:
            try:
                pictures.save_picture(step.preview(), self._path, overwrite=True, parameters=_MARK)
            except pictures.PictureError as problem:  # which must not cost the picture
                log.warning("%s", problem)
