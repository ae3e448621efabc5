"""A Ray cluster of two nodes with one processor each. Run it only in a network namespace.

It prints its address. When it reads a line it waits until the second node is drawing, and kills it.
It stops at the end of its input.
"""

import os
import socket
import sys
import time
from contextlib import suppress

import psutil

from sdnet.farm.ray_engine import web_requests_refused


def command_of(process):
    with suppress(psutil.Error):
        return process.cmdline()
    return []


def main():
    assert os.environ["RAY_USAGE_STATS_ENABLED"] == "0"
    from ray.cluster_utils import Cluster

    cluster, small = Cluster(), {"object_store_memory": 100 << 20, "include_log_monitor": False}
    notice_quickly = {
        "health_check_initial_delay_ms": 0,
        "health_check_period_ms": 500,
        "health_check_failure_threshold": 3,
    }
    port_holder = socket.socket()
    try:
        with web_requests_refused(port_holder):  # the head would ask cloud metadata addresses
            cluster.add_node(
                num_cpus=1, include_dashboard=False, no_monitor=True, _system_config=notice_quickly, **small
            )
        second = cluster.add_node(num_cpus=1, **small)
        print(cluster.address, second.node_id, flush=True)
        if sys.stdin.readline():
            raylet = psutil.Process(second.all_processes["raylet"][0].process.pid)
            deadline = time.monotonic() + 120
            while not any("sdnet_worker" in " ".join(command_of(each)) for each in raylet.children(recursive=True)):
                assert time.monotonic() < deadline, "the second node was given no picture"
                time.sleep(0.1)
            for process in [raylet, *raylet.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            print("killed", flush=True)
            sys.stdin.read()
    finally:
        cluster.shutdown()
        port_holder.close()


if __name__ == "__main__":
    main()
