"""`sdnet doctor`: what this machine can run, and how to fix what it cannot."""

from __future__ import annotations

import argparse
import dataclasses
import json
import sys
import textwrap
from collections.abc import Iterator
from importlib.util import find_spec
from itertools import chain
from typing import Any

from sdnet_proto.device_kinds import device_syntax
from sdnet_proto.sizes import format_size
from sdnet_worker.doctor import Finding, examine

REPORT_VERSION = 1
SOMETHING_FAILS = 1
_INDENT = " " * 9


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--device", metavar="DEVICE", help=f"only gpu, {device_syntax()} or part of a name (default: all)")
    add("--quick", action="store_true", help="list the devices without testing their kernels")
    add("--json", action="store_true", help="print the findings as JSON")


def _fact(name: str, value: Any) -> str:
    if name.endswith(" bytes"):
        return f"{name.removesuffix(' bytes')}: {format_size(value)}"
    if isinstance(value, bool):
        value = "yes" if value else "no"
    return f"{name}: {value}"


def _shown(finding: Finding) -> str:
    lines = [f"{finding.level:<9}{finding.subject}: {finding.text}"]
    if finding.subject != "system":  # whose text already holds its facts
        lines += [_INDENT + _fact(name, value) for name, value in finding.facts.items()]
    lines += textwrap.wrap(
        finding.remedy, 100, initial_indent=_INDENT, subsequent_indent=_INDENT, break_on_hyphens=False
    )
    return "\n".join(lines)


def _status(text: str) -> None:
    """Show a line on the terminal that the next one overwrites."""
    if sys.stderr.isatty():
        print(f"\r{text[:39]:<39}", end="\r", file=sys.stderr, flush=True)


def _examine_detectors() -> Iterator[Finding]:
    if find_spec("onnxruntime"):
        yield Finding("ok", "detectors", "ONNX Runtime is installed")
        return
    text = "ONNX Runtime is not installed, so poses, depth, line art, faces and backgrounds cannot be detected"
    remedy = (
        'Install sdnet\'s `vision` extra, with `pip install ".[vision]"` in the clone. In Termux, run '
        "`pkg install python-onnxruntime`. A machine that only lends its devices does not need it."
    )
    yield Finding("note", "detectors", text, remedy)


def run(args: argparse.Namespace) -> int:
    findings = []
    of_devices = examine(args.device, test_kernels=not args.quick, progress=lambda name: _status(f"tested {name}"))
    for finding in chain(of_devices, () if args.device else _examine_detectors()):
        findings.append(finding)
        _status("")
        if not args.json:
            print(_shown(finding), flush=True)
    healthy = all(finding.level != "problem" for finding in findings)
    if args.json:
        listed = [dataclasses.asdict(finding) for finding in findings]
        print(json.dumps({"version": REPORT_VERSION, "healthy": healthy, "findings": listed}))
    return 0 if healthy else SOMETHING_FAILS
