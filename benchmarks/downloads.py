"""Times a download from a hub on loopback, or from an address, and the hashing that is left for the first picture.

python benchmarks/downloads.py [--gigabytes 2] [--address OWNER/NAME:FILE]
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from sdnet.files.containers import open_tensors
from sdnet.files.digests import to_weights
from sdnet.files.download import download
from sdnet.files.integrity import remembered_sha256
from sdnet.files.listings import list_files
from support.hub import LocalHub


def serve(folder, gigabytes, pipe):
    """The hub has a process of its own, so that it takes no time from the download's interpreter."""
    matrix = np.random.default_rng(0).random((4096, 4096), np.float32).astype(np.float16)
    path = folder / "served.safetensors"
    save_file({f"layers.{index}.weight": matrix for index in range(round(gigabytes * 1e9 / matrix.nbytes))}, path)
    hub = LocalHub()
    hub.add("local/model", {path.name: path})
    pipe.send(hub.environment())
    pipe.recv()


def measure(address, target):
    listing = list_files(address)
    [file] = (file for file in listing.files if file.name == listing.named)
    began, processor = time.perf_counter(), time.process_time()
    download(file, target)
    seconds, processor = time.perf_counter() - began, time.process_time() - processor
    print(f"{file.size / 1e9:.2f} GB, downloaded and checked at {file.size / seconds / 1e6:.0f} MB/s")
    print(f"{processor / file.size * 1e9:.1f} s of processor time for each GB")
    began = time.perf_counter()
    to_weights(open_tensors(target).tensors)
    remembered_sha256(target)
    print(f"the first picture then gets the file's hash and its tensors' in {time.perf_counter() - began:.3f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=2)
    parser.add_argument("--address")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["SDNET_HOME"] = str(folder / "home")
        if not args.address:
            ours, theirs = multiprocessing.Pipe()
            multiprocessing.Process(target=serve, args=(folder, args.gigabytes, theirs), daemon=True).start()
            os.environ.update(ours.recv())
        measure(args.address or "local/model:served.safetensors", folder / "downloaded.safetensors")


if __name__ == "__main__":
    main()
