"""A private network of namespaces on one bridge, with rate limits and partitions. Nothing leaves it."""

import ctypes
import fcntl
import os
import secrets
import shutil
import signal
import struct
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import NamedTuple

_CLONE_NEWNET = 0x40000000
_TUNSETIFF, _TAP_WITHOUT_HEADER = 0x400454CA, 0x1002


class Wifi(NamedTuple):
    round_trip: float = 0.035
    loss: float = 0.02  # of the packets in each direction
    bits_per_second: float = 20e6
    seed: int = 0
    shared: bool = False  # All such hosts of a network take turns on one medium, in both directions.


JUMBO = 60_000  # bytes in a frame. With smaller ones, a delayed gigabit link would take a core to itself


def cable(megabits):
    """With 2 ms of delay each way. Use it in a network of JUMBO frames."""
    return Wifi(0.004, 0, 1e6 * megabits)


def channel(megabits):
    """One half-duplex medium for all hosts that are given it, with a 6 ms round trip. Use JUMBO frames here too."""
    return Wifi(0.006, 0, 1e6 * megabits, shared=True)


def _run(*command, stdin=None):
    done = subprocess.run(command, input=stdin, capture_output=True, text=True)
    assert done.returncode == 0, f"{' '.join(command)}: {done.stderr}"
    return done.stdout


@cache
def available():
    """Namespaces need root, iproute2 and nftables."""
    tools = all(map(shutil.which, ("ip", "tc", "nft", "unshare")))
    return tools and subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True).returncode == 0


@contextmanager
def _entered(namespace):
    setns = ctypes.CDLL(None, use_errno=True).setns
    with open("/proc/thread-self/ns/net") as outer, open(f"/run/netns/{namespace}") as inner:
        assert setns(inner.fileno(), _CLONE_NEWNET) == 0, os.strerror(ctypes.get_errno())
        try:
            yield
        finally:
            setns(outer.fileno(), _CLONE_NEWNET)


def _open_tap(namespace, name):
    with _entered(namespace):
        tap = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
        fcntl.ioctl(tap, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _TAP_WITHOUT_HEADER))
    return tap


class Host:
    def __init__(self, network, number):
        self.name, self._switch, self._radio = f"{network.name}-{number}", network.name, None
        self._mtu = str(network.mtu)
        self.ip, self._port = f"10.77.0.{number}", f"port{number}"
        _run("ip", "netns", "add", self.name)

    def _start_radio(self, wifi, medium):
        taps = _open_tap(self.name, "eth0"), _open_tap(self._switch, self._port)
        settings = wifi.round_trip, wifi.loss, wifi.bits_per_second, wifi.seed, medium if wifi.shared else ""
        command = [sys.executable, "-P", Path(__file__).with_name("radio.py"), *map(str, (*taps, *settings))]
        radio = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, pass_fds=taps)
        for tap in taps:
            os.close(tap)
        assert radio.stdout.readline() == b"ready\n"
        self._radio = radio.pid
        return radio

    def _plug_in(self):
        switch = self._switch
        if not self._radio:
            pair = ["type", "veth", "peer", "name", "eth0", "netns", self.name]
            _run("ip", "-n", switch, "link", "add", self._port, *pair)
        _run("ip", "-n", switch, "link", "set", self._port, "mtu", self._mtu, "master", "switch", "up")
        setup = f"link set lo up\nlink set eth0 mtu {self._mtu} up\naddress add {self.ip}/24 dev eth0\n"
        _run("ip", "-n", self.name, "-batch", "-", stdin=setup)

    def command(self, argv):
        return ["ip", "netns", "exec", self.name, *map(str, argv)]

    def run(self, argv, env=None, **options):
        """subprocess.run in this host, with text output captured. `env` is added to ours."""
        options = {"capture_output": True, "text": True, **options}
        return subprocess.run(self.command(argv), env={**os.environ, "SDNET_INTERFACE": "", **(env or {})}, **options)

    def entered(self):
        """Sockets, threads and processes that this thread makes meanwhile live in the host.

        gRPC connects from threads of its own, so run a coordinator with `run` or `command` instead.
        """
        return _entered(self.name)

    def limit(self, rate):
        """Limit both directions to a rate such as "100mbit"."""
        shape = ["tbf", "rate", rate, "burst", "512kb" if "gbit" in rate else "64kb", "latency", "50ms"]
        for namespace, device in ((self.name, "eth0"), (self._switch, self._port)):
            _run("tc", "-n", namespace, "qdisc", "replace", "dev", device, "root", *shape)

    def drop(self, incoming=None, outgoing=None):
        """Silently drop the packets that match these nftables expressions, until `heal`."""
        chains = "".join(
            f"chain {hook} {{ type filter hook {hook} priority 0; {match} drop; }}\n"
            for hook, match in (("input", incoming), ("output", outgoing))
            if match
        )
        _run(*self.command(["nft", "-f", "-"]), stdin=f"table inet faults {{\n{chains}}}\n")

    def partition(self):
        self.drop('iifname "eth0"', 'oifname "eth0"')

    def heal(self):
        _run(*self.command(["nft", "flush", "ruleset"]))

    def cut(self):
        """For a host on Wi-Fi: lose every frame until `restore`."""
        os.kill(self._radio, signal.SIGUSR1)

    def restore(self):
        os.kill(self._radio, signal.SIGUSR2)

    def add_address(self, ip):
        _run("ip", "-n", self.name, "address", "add", f"{ip}/24", "dev", "eth0")

    def change_address(self, ip):
        _run("ip", "-n", self.name, "address", "del", f"{self.ip}/24", "dev", "eth0")
        self.add_address(ip)
        self.ip = ip

    def bytes_moved(self):
        """Received and sent on its link, headers included."""
        counters = [f"/sys/class/net/eth0/statistics/{way}_bytes" for way in ("rx", "tx")]
        return tuple(map(int, _run(*self.command(["cat", *counters])).split()))


class Network:
    """A context manager. End the processes in its hosts before leaving it."""

    def __init__(self, mtu=1500):
        self.name, self.mtu = f"sdnet-{secrets.token_hex(4)}", mtu
        self._hosts, self._radios = [], []
        self._medium = Path(tempfile.gettempdir(), f"{self.name}.medium")

    def __enter__(self):
        _run("ip", "netns", "add", self.name)
        try:
            _run("ip", "-n", self.name, "link", "add", "switch", "up", "type", "bridge", "mcast_snooping", "0")
        except BaseException:
            self.__exit__()
            raise
        return self

    def host(self, wifi=None):
        """On a cable, or behind a link with the traits of a `Wifi`."""
        host = Host(self, len(self._hosts) + 1)
        self._hosts.append(host)
        if wifi:
            self._radios.append(host._start_radio(wifi, self._medium))
        host._plug_in()
        return host

    def __exit__(self, *_):
        for radio in self._radios:
            radio.communicate()
        self._medium.unlink(missing_ok=True)
        for name in (*(host.name for host in self._hosts), self.name):
            _run("ip", "netns", "delete", name)
