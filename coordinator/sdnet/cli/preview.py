"""`--preview`: a file that shows the picture while it is drawn."""

from __future__ import annotations

import argparse
import logging
from pathlib import Path

from sdnet import pictures, values
from sdnet.options import MAX_STEPS, OptionError
from sdnet.pictures.writing import check_destination
from sdnet.pipeline import Step

log = logging.getLogger(__name__)


class Preview:
    def __init__(self, args: argparse.Namespace) -> None:
        self._path = Path(args.preview_path).expanduser()
        check_destination(self._path)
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
                pictures.save_picture(step.preview(), self._path, overwrite=True)
            except pictures.PictureError as problem:  # which must not cost the picture
                log.warning("%s", problem)
