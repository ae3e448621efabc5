"""`sdnet serve`: the web page, and A1111's and OpenAI's APIs."""

from __future__ import annotations

import argparse
import os
import secrets
import sys
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path

from sdnet.cli import flags
from sdnet.options import DEFAULT_MODEL, FIELDS, UPSCALE, Options, values
from sdnet_proto.addresses import confined_interface
from sdnet_proto.errors import Flag, SdnetError
from sdnet_proto.home import home
from sdnet_proto.sizes import parse_size

MIN_PASSWORD = 8
_EXTRA = ("fastapi", "fastapi_offline", "prometheus_client", "python_multipart", "uvicorn")
_PER_REQUEST = ("from", *(field.flag for field in FIELDS.values() if field.per_request))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("server").add_argument
    add(
        "--host",
        "-l",
        "--listen-ip",
        default="127.0.0.1",
        help="where to listen; 0.0.0.0 is everywhere (default: this machine only)",
    )
    add("--port", "--listen-port", default=7860, help="0 takes any free one (default: 7860)")
    add("--api-auth", metavar="USER:PASSWORD", help="needed on any other --host; also read from SDNET_API_AUTH")
    add("--tls-cert", metavar="FILE", help="serve HTTPS with this certificate")
    add("--tls-key", metavar="FILE", help="its key, unless the certificate's file holds it")
    add("-o", "--output", dest="gallery", metavar="FOLDER", help="the gallery (default: ~/.sdnet/gallery)")
    add("--queue-size", default=16, metavar="N", help="requests that may wait; more are told 'busy' (default: 16)")
    add("--max-request", default="32M", metavar="SIZE", help="the largest request (default: 32M)")
    flags.add_picture_flags(parser, prompt_argument=False)
    flags.add_cluster_flags(parser)


def run(args: argparse.Namespace) -> int:
    if not all(map(find_spec, _EXTRA)):
        raise SdnetError("'sdnet serve' needs the server extra; in sdnet's folder, run: pip install '.[server]'")
    from sdnet.lookup.files import with_absolute_paths, with_files_found
    from sdnet.lookup.models_folder import ModelsFolder
    from sdnet.pipeline.pipeline import Pipeline
    from sdnet.server.app import HttpServer, create_app, listen
    from sdnet.server.gallery import Gallery
    from sdnet.server.job_store import JobStore
    from sdnet.server.service import JobService
    from sdnet.server.settings import Settings

    port = flags.read_flag("--port", values.whole(0, 65535), args.port)
    queue_size = flags.read_flag("--queue-size", values.whole(1, 1000), args.queue_size)
    max_request = flags.read_flag("--max-request", parse_size, args.max_request)
    host = _host(args.host)
    credential = _credential(args.api_auth or os.environ.get("SDNET_API_AUTH"), host)
    if args.tls_key and not args.tls_cert:
        raise SdnetError("--tls-key needs a --tls-cert FILE")
    given = flags.given_options(args)
    if misplaced := [flag for flag in _PER_REQUEST if flag in dict(args.given)]:
        raise SdnetError(f"--{misplaced[0]} is for each request to choose; leave it out of 'sdnet serve'")
    given = {flag: value for flag, value in given.items() if flag not in _PER_REQUEST}  # saved for other commands
    if given.get("mode") == UPSCALE:
        raise SdnetError("--mode upscale is for each request to choose; leave it out of 'sdnet serve'")

    folder = Path(os.path.expanduser(given["models-dir"])) if "models-dir" in given else None
    if "model" not in given and "diffusion-model" not in given:
        given["model"] = next(iter(ModelsFolder(folder).listing("model").values())) if folder else DEFAULT_MODEL
    base = with_absolute_paths(with_files_found(Options.from_dict(given), complete=False))
    _check_named(base)
    vae = os.fspath(base.vae) if base.vae else None
    settings = Settings(base, ModelsFolder(folder, base.main_file, vae, base), given)
    settings.update({"sd_model_checkpoint": settings.describe()["sd_model_checkpoint"]})  # finds its encoder and VAE
    pictures = Path(os.path.expanduser(args.gallery)) if args.gallery else home() / "gallery"
    gallery = Gallery(pictures, private=not args.gallery)

    with (
        listen(host, port) as listener,
        Pipeline(**flags.cluster_settings(args)) as pipeline,
        closing(JobStore(home() / "queue", pictures, port)) as store,
        closing(JobService(pipeline, settings, gallery, store, queue_size=queue_size)) as service,
    ):
        service.defaults()  # a bad model or flag ends the command now, rather than each request later
        app = create_app(service, credential=credential, max_request_bytes=max_request)
        shown = {"0.0.0.0": "localhost", "::": "localhost"}.get(host, f"[{host}]" if ":" in host else host)
        address = f"{'https' if args.tls_cert else 'http'}://{shown}:{listener.getsockname()[1]}"

        def announce() -> None:
            everywhere = ", and on this machine's other addresses" if host in ("0.0.0.0", "::") else ""
            print(f"Serving on {address}{everywhere}. Ctrl-C stops it.", file=sys.stderr, flush=True)

        server = HttpServer(app, service, announce, args.tls_cert, args.tls_key)
        service.restore()
        server.run([listener])
    return 0


def _check_named(base: Options) -> None:
    """Only some requests use these, so drawing with the defaults would not find them missing."""
    for name in ("wildcards_dir", "upscalers_dir", "ip_adapter", "clip_vision"):
        if (path := getattr(base, name)) and not os.path.exists(path):
            raise SdnetError(Flag(name), f" {path} does not exist")


def _host(given: str) -> str:
    host = given.strip("[] ") or "0.0.0.0"
    return (confined_interface() or host) if host in ("0.0.0.0", "::") else host


def _credential(given: str | None, host: str) -> str | None:
    from sdnet.server.guard import is_loopback

    example = f"SDNET_API_AUTH=me:{secrets.token_urlsafe(9)}"
    if not given:
        if not is_loopback(host):
            raise SdnetError(
                f"anyone who reaches {host} could use your devices, so it needs a credential; "
                f"give --api-auth USER:PASSWORD, or set one such as {example}"
            )
        return None
    user, _, password = given.partition(":")
    if not user or len(password) < MIN_PASSWORD:
        raise SdnetError(
            f"the credential must be USER:PASSWORD, with {MIN_PASSWORD} characters or more, like {example}"
        )
    return given
