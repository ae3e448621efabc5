"""stable-diffusion.cpp's side of peers.py, through its `sd-server` on loopback.

The times are those in its log, which leave out HTTP and the PNG and are rounded to 10 ms.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import socket
import subprocess
import tempfile
import urllib.request
from contextlib import ExitStack
from pathlib import Path

import psutil
from model_files import model_files
from peers_cases import Case, Entrant, new_prompts

from support.workers import wait_until

_LOGGED = {
    "picture": "generate_image",
    "text": "get_learned_condition",
    "all steps": "sampling",
    "decode": "decode_first_stage",
}
_NO_TENSOR_CORES = {"GGML_VK_DISABLE_COOPMAT": "1", "GGML_VK_DISABLE_COOPMAT2": "1"}


class SdcppSide:
    def __init__(self, entrant: Entrant, case: Case, args: argparse.Namespace, stack: ExitStack) -> None:
        self._case = case
        self._stack = stack
        self._prompts = new_prompts()
        # It draws only whole pictures, so the first row that is asked for gives all its figures.
        self._row = args.rows[0]
        self._steps = case.steps if "picture" in args.rows else 1
        self._log = Path(stack.enter_context(tempfile.TemporaryDirectory()), "log")
        files = model_files(entrant.family, args.folder, entrant.weights, blocks=args.blocks)
        self._command = [args.sdcpp, "--threads", str(args.threads or psutil.cpu_count(logical=False))]
        for option, path in files.items():
            self._command += [f"--{option.replace('_', '-')}", path]
        self._is_vulkan = entrant.device == "vulkan"
        if self._is_vulkan:
            self._command += ["--diffusion-fa", "--vae-conv-direct"]
        if entrant.has("direct"):
            self._command.append("--diffusion-conv-direct")
        self._environment = os.environ | (_NO_TENSOR_CORES if entrant.has("no-tensor-cores") else {})

    def load(self) -> None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = free.getsockname()[1]
        command = [*self._command, "--listen-ip", "127.0.0.1", "--listen-port", str(self._port), "--verbose"]
        with self._log.open("w") as log:
            server = subprocess.Popen(command, env=self._environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        self._stack.enter_context(server)
        self._stack.callback(server.kill)

        def is_listening() -> bool:
            if server.poll() is not None:
                raise RuntimeError(f"sd-server ended:\n{self._logged()[-2000:]}")
            return any(each.status == psutil.CONN_LISTEN for each in psutil.Process(server.pid).net_connections())

        wait_until(is_listening, 3600, "sd-server to start")
        if self._is_vulkan and "matrix cores" not in self._logged():
            raise RuntimeError("sd-server found no Vulkan device, and would draw on the processor")
        self._draw(1)  # it compiles its shaders

    def _logged(self) -> str:
        return self._log.read_text(errors="replace")

    def _draw(self, steps: int) -> None:
        body = {"prompt": next(self._prompts), "width": self._case.size, "height": self._case.size}
        body |= {"steps": steps, "cfg_scale": self._case.guidance, "sampler_name": "euler"}
        address = f"http://127.0.0.1:{self._port}/sdapi/v1/txt2img"
        request = urllib.request.Request(address, json.dumps(body).encode(), {"Content-Type": "application/json"})
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
                response.read()
        except OSError as problem:
            raise RuntimeError(f"sd-server drew nothing:\n{self._logged()[-2000:]}") from problem

    def measure(self, row: str) -> dict[str, float | str]:
        if row != self._row:
            return {}
        self._draw(self._steps)
        log = self._logged()
        times = {
            figure: float(re.findall(rf"{name} completed(?:, taking| in) ([\d.]+)s", log)[-1])
            for figure, name in _LOGGED.items()
        }
        times["step"] = times["all steps"] / self._steps
        if self._steps != self._case.steps:
            del times["picture"]
        cores = re.search(r"matrix cores: (\w+)", log)
        return times | ({"matrix cores": cores[1]} if cores else {})


prepare = SdcppSide
