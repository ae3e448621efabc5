"""Starting and stopping `sdnet serve`, and its credential."""

import datetime
import ipaddress
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection

import psutil
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from sdnet.cli.main import main
from support.server import Server
from support.workers import has_ended, wait_until


@pytest.mark.parametrize(
    ("args", "remedy"),
    [
        # The second mistake keeps it from ever listening there, even if the first went unnoticed.
        (["--host", "0.0.0.0", "--tls-key", "key.pem"], "--api-auth USER:PASSWORD"),
        (["--api-auth", "me:short"], "8 characters"),
        (["--port", "seventy"], "--port must be"),
        (["--models-dir", "no-such-folder"], "is not a folder"),
        (["-m", "missing.safetensors"], "missing.safetensors"),
        (["--sampling-method", "guess"], "no sampler"),
        (["-i", "a.png"], "for each request"),
        (["--format", "jpeg"], "the gallery holds PNG files"),
        (["--library", __file__], "--library must be a folder"),
        (["--tls-cert", "missing.pem"], "--tls-cert"),
    ],
)
def test_mistakes_end_the_command_with_a_remedy(args, remedy, capsys, monkeypatch):
    if "--host" in args:
        monkeypatch.delenv("SDNET_INTERFACE")
    assert main(["serve", "-m", "demo", "--port", "0", *args]) == 2
    assert remedy in capsys.readouterr().err


def test_a_port_in_use_is_named(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "-m", "demo", "--port", str(taken.getsockname()[1])]) == 2
    assert "choose another --host or --port" in capsys.readouterr().err


def write_certificate(path):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name = x509.Name.from_rfc4514_string("CN=test")
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now, now + datetime.timedelta(1))
    names = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.write_bytes(builder.add_extension(names, False).sign(key, hashes.SHA256()).public_bytes(pem) + secret)
    return str(path)


def test_a_credential_guards_every_route(tmp_path):
    certificate = write_certificate(tmp_path / "server.pem")
    with Server("--tls-cert", certificate, env={"SDNET_API_AUTH": "me:long: enough"}) as server:
        server.session.verify = certificate
        for path in ("/", "/static/main.js", "/docs", "/openapi.json", "/sdapi/v1/options", "/page/gallery"):
            assert server.get(path).headers["WWW-Authenticate"].startswith("Basic")
            assert server.get(path, auth=("me", "long: enough")).status_code == 200
        for wrong in ("Basic bWU6bm8=", "Basic é", "Bearer é", "Bearer", "Digest x"):
            assert server.get("/metrics", headers={"Authorization": wrong}).status_code == 401
        bearer = {"Authorization": "Bearer long: enough", "Host": "studio.example"}
        assert server.get("/sdapi/v1/options", headers=bearer).status_code == 200
        plain = server.session.get(f"http://127.0.0.1:{server.port}/sdapi/v1/options", headers=bearer)
        assert plain.status_code == 403 and "only over HTTPS" in plain.text
        assert server.get("/sdapi/v1/options", headers=bearer | {"Origin": "https://b.example"}).status_code == 403


def test_ctrl_c_answers_waiting_clients_and_stops_local_workers():
    with ThreadPoolExecutor(1) as pool:
        with Server("--place", "cpu", "-t", "1") as server:
            pending = pool.submit(server.post, "/sdapi/v1/txt2img", {"steps": 1000, "n_iter": 60})
            wait_until(lambda: any(job["step"] for job in server.state()["jobs"]), 120)
            children = psutil.Process(server.process.pid).children(recursive=True)
        assert '"interrupted": true' in pending.result().json()["info"]
    assert children
    wait_until(lambda: all(map(has_ended, children)))


def half_sent(server, stack, size=1000, length=100_000):
    client = stack.enter_context(socket.create_connection(("127.0.0.1", server.port), timeout=60))
    head = f"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {length}"
    client.sendall(f"POST /sdapi/v1/txt2img HTTP/1.1\r\n{head}\r\n\r\n".encode() + b" " * size)
    return client


@pytest.mark.parametrize(
    "signals", [[signal.SIGTERM], [signal.SIGINT] * 2, [signal.SIGINT] * 6], ids=["SIGTERM", "twice", "again and again"]
)
def test_it_stops_without_a_traceback_while_requests_are_half_sent(signals):
    with ExitStack() as stack:
        server = stack.enter_context(Server("--place", "opencl", "-t", "1", codes=(0, 130) if signals[2:] else (0,)))
        server.post("/page/txt2img", {"steps": 1000, "n_iter": 60})
        for _ in range(3):
            half_sent(server, stack)
        server.state()
        for each in signals:
            server.process.send_signal(each)
            time.sleep(0.05)
        server.process.wait(60)


def test_stalled_clients_are_timed_out_and_give_their_room_back_while_one_that_polls_keeps_its_connection():
    with ExitStack() as stack:
        server = stack.enter_context(Server("--max-request", "64K"))
        polling = stack.enter_context(closing(HTTPConnection("127.0.0.1", server.port, timeout=60)))
        polling.request("GET", "/sdapi/v1/progress")
        polling.getresponse().read()
        stalled = [half_sent(server, stack, (64 << 10) - 1, 64 << 10) for _ in range(16)]
        mute = stack.enter_context(socket.create_connection(("127.0.0.1", server.port), timeout=60))
        mute.sendall(b"GET / HT")
        wait_until(lambda: server.post("/sdapi/v1/options", {"unknown": "x" * 100}).status_code == 503, 10)
        for client in stalled:
            assert client.recv(4096).startswith(b"HTTP/1.1 408")
        with suppress(ConnectionResetError):
            assert mute.recv(1) == b""
        assert server.post("/sdapi/v1/options", {"unknown": "x" * 100}).status_code == 200
        polling.request("GET", "/sdapi/v1/progress")
        assert polling.getresponse().status == 200


def test_a_picture_sent_as_a_list_of_pixels_is_refused_before_it_is_parsed():
    with Server() as server:
        process = psutil.Process(server.process.pid)
        before = process.memory_info().rss
        for pixels in (600_000, 20_000):
            answer = server.post("/sdapi/v1/img2img", {"init_images": [[128, 128, 128]] * pixels})
            assert answer.status_code == 422 and answer.json()["detail"].count("init_images") == 1
        assert process.memory_info().rss < before + (64 << 20)
