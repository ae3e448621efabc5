"""The README's two-device command, on a phone's terms. Needs root.

The worker sits in another namespace with an empty cache and a 1024 MB buffer limit, behind a 200 Mbit/s link that is
cut for 4 s and restored for 2 s from before the command starts until it ends. The reference is diffusers' picture of
the same prompt in f32, with seed 42, guidance 7, and Euler on the Karras schedule.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from agreement import F32_DECIBELS, psnr
from PIL import Image

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from support.flapping import flapping
from support.netns import Network, Wifi
from support.workers import KEY, Worker

LIKE_A_PHONE = """
import importlib.util, pyopencl
assert not importlib.util.find_spec("torch") and pyopencl.get_cl_header_version() == (1, 2)
"""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("reference")
    parser.add_argument("python", help="of an install of sdnet with no torch, and pyopencl built for OpenCL 1.2")
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args()
    subprocess.run([args.python, "-c", LIKE_A_PHONE], check=True)
    reference = Image.open(args.reference)
    with Network() as network, tempfile.TemporaryDirectory() as home:
        desk, phone = network.host(), network.host(Wifi(loss=0, bits_per_second=200e6))
        env = {"POCL_MEMORY_LIMIT": "4", "SDNET_HOME": f"{home}/phone"}  # PoCL then refuses larger buffers
        worker = Worker(name="phone", namespace=phone, env=env, python=args.python)
        words = ["generate", "a lighthouse at dusk", "-m", os.path.abspath(args.model), "--place", "unet=phone,vae=cpu"]
        words += ["--type", "f32", "--scheduler", "karras", "--steps", args.steps, "--json", "-o", f"{home}/out.png"]
        words += ["-W", reference.width, "-H", reference.height]
        with worker, flapping(phone, cuts=math.inf) as cuts:
            command, env = [sys.executable, "-m", "sdnet", *words], {"SDNET_KEY": KEY, "SDNET_HOME": home}
            done = desk.run(command, env, capture_output=False, stdout=subprocess.PIPE, check=True)
        report, decibels = json.loads(done.stdout), psnr(Image.open(f"{home}/out.png"), reference)
    print(f"{decibels:.1f} dB (at least {F32_DECIBELS}) in {report['seconds']:.0f} s, through {len(cuts)} cuts")
    print(f"plan {report['plan']}, {len(report['failovers'])} failovers, {report['weight_bytes_sent'] >> 20} MiB sent")
    print(f"the phone's largest buffer: {report['workers']['phone']['largest_buffer_bytes'] >> 20} MiB")
    return decibels < F32_DECIBELS or report["plan"]["unet"] != ["phone"]


if __name__ == "__main__":
    sys.exit(main())
