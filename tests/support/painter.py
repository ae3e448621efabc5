"""A farm engine that paints each picture one colour from its prompt and seed."""

import io
import json
import zlib
from concurrent.futures import Future

from PIL import Image

from sdnet import Options, SdnetError
from sdnet.cluster import NoWorker
from sdnet.families import ModelError
from sdnet.farm.batch import run_batch
from sdnet.farm.engine import FinishedFile
from sdnet.farm.jobfile import JobRow
from sdnet.farm.reporting import BatchListener
from sdnet.pictures.writing import FORMATS


class Painter(BatchListener):
    capacity = 3

    def __init__(self, stop_after=None):
        self.asked, self.failures, self._stop_after = [], [], stop_after

    def draw(self, options):
        if len(self.asked) == self._stop_after:
            self.interrupted = options
            raise NoWorker("all gone")
        self.asked.append((options.prompt, options.seed))
        if options.model == "absent":
            raise ModelError("there is no such model")
        future, file = Future(), io.BytesIO()
        if options.prompt == "black":
            future.set_exception(SdnetError("not finite"))
        else:
            Image.new("RGB", (8, 8), zlib.crc32(repr(self.asked[-1]).encode()) >> 8).save(
                file, options.output_format, quality=options.quality
            )
            future.set_result(FinishedFile(file.getvalue(), ("painter",), 0.1))
        return future

    def failed(self, line, message):
        self.failures.append((line, message))

    drain = close = activity = lambda self: ""


def jobs(*rows, **defaults):
    for line, row in enumerate(rows, 1):
        row = {"prompt": row} if isinstance(row, str) else dict(row)
        output = row.pop("output", None)
        yield JobRow(line, Options(**{**defaults, **row}), output)


def manifest(folder):
    return json.loads((folder / "manifest.json").read_text(encoding="utf-8"))


def pictures(folder):
    """Each picture's bytes by its path in the folder, with those in earlier/."""
    files = (path for path in folder.rglob("*") if path.suffix.lower() in FORMATS and "contact-sheet" not in path.name)
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def farm(folder, rows, painter=None, redo=False):
    painter = painter or Painter()
    painter.tally = run_batch(rows, folder, lambda: painter, painter, redo=redo)
    return painter
