"""Compile proto/sdnet.proto to the descriptor set that sdnet_proto loads. Needs grpcio-tools."""

import subprocess
import sys
from pathlib import Path

PROTO = Path(__file__).resolve().parents[1] / "proto"

if __name__ == "__main__":
    target = sys.argv[1] if len(sys.argv) > 1 else PROTO / "sdnet_proto" / "sdnet.binpb"
    protoc = [sys.executable, "-m", "grpc_tools.protoc"]
    sys.exit(subprocess.call([*protoc, f"-I{PROTO}", f"--descriptor_set_out={target}", "sdnet.proto"]))
