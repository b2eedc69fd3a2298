"""Takes the chat page's files from a llama-server that has no model and sees no card.

The page is built into the binary, under file names that differ from build to build. So the crawler
starts from the page itself and its service worker, and fetches every file that a file mentions.
"""

import asyncio
import gzip
import re
import tempfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn
from urllib.parse import urljoin

import aiohttp
import xxhash

from proxy.catalog.models import Catalog
from proxy.concurrency import first_of, in_thread
from proxy.errors import BackendError
from proxy.llama import flags
from proxy.llama.binary import helper_environment, may_ask
from proxy.llama.client import CONNECTION_ERRORS, BackendClient
from proxy.llama.files import Stamp, file_stamp, program_files
from proxy.process.child import Process, Supervisor, describe_exit

# No route of llama-server's API ends like this.
STATIC_SUFFIX = r"\.(?:m?js|css|html|json|webmanifest|wasm|svg|png|ico|webp|jpg|woff2?|ttf)"
_MENTION = re.compile(rf"""["'`(}}]([\w./@~-]{{1,200}}{STATIC_SUFFIX})["'`)?#]""".encode())
# The service worker lists every file. It is not served, since it would answer for /ui as well.
_SERVICE_WORKER = "/sw.js"
_KEPT_HEADERS = ("Content-Type", "Cross-Origin-Embedder-Policy", "Cross-Origin-Opener-Policy")
_FETCH_TIMEOUT = 30
_NO_CARDS = {
    "CUDA_VISIBLE_DEVICES": "-1",
    "HIP_VISIBLE_DEVICES": "-1",
    "ROCR_VISIBLE_DEVICES": "-1",
    "MUSA_VISIBLE_DEVICES": "-1",
    "GGML_VK_VISIBLE_DEVICES": "",  # here -1 is an error
    "ONEAPI_DEVICE_SELECTOR": "*:cpu",
}


@dataclass(frozen=True)
class PageFile:
    """One file of the page, ready to be sent."""

    gzipped: bytes
    headers: dict[str, str]
    digest: str


@dataclass(frozen=True)
class Source:
    """A llama-server binary that may have the page. It compares unequal after a rebuild."""

    program: str
    launcher: tuple[str, ...]
    env: dict[str, str]
    stamps: tuple[Stamp | None, ...]


def sources_in(catalog: Catalog) -> list[Source]:
    """Return the llama-server binaries of the configuration, in its order. Blocks."""
    sources: dict[tuple[str, ...], Source] = {}
    for model in catalog.models.values():
        if not model.settings.is_llama:
            continue
        line = model.deployments[0].command_line()
        launcher = line.bare_launcher
        # A command that names no model runs a wrapper script, which would load its own.
        names_model = line.has(flags.MODEL, flags.HF_REPO, flags.MODEL_URL, flags.DOCKER_REPO)
        if launcher in sources or not ((names_model or line.model_preset) and may_ask(line)):
            continue
        if files := program_files(line.program, line.env):
            env = helper_environment(line.env) | _NO_CARDS
            sources[launcher] = Source(line.program, launcher, env, tuple(map(file_stamp, files)))
    return list(sources.values())


async def fetch_page(source: Source, supervisor: Supervisor) -> dict[str, PageFile]:
    """Run the server for a moment, and return the page's files by path. Raises BackendError."""
    with tempfile.TemporaryDirectory(dir=supervisor.folder) as folder:
        socket = Path(folder, "s.sock")
        argv = [*source.launcher, "--host", str(socket), "--device", "none"]
        # The cache is empty, or a server without a model would offer the models in it.
        process = Process(argv, source.env | {"LLAMA_CACHE": folder}, supervisor, lambda _: None)
        client = BackendClient(socket)

        async def exit_error() -> NoReturn:
            raise BackendError(f"it needs a model to run ({describe_exit(await process.wait())})")

        try:
            async with asyncio.timeout(_FETCH_TIMEOUT):
                await process.start()
                return await first_of(_crawl(client), exit_error())
        except TimeoutError:
            raise BackendError(f"it did not answer within {_FETCH_TIMEOUT} s") from None
        except (*CONNECTION_ERRORS, gzip.BadGzipFile, zlib.error, EOFError) as error:
            raise BackendError(f"its answer was broken ({type(error).__name__})") from None
        finally:
            await process.stop(timeout=1)
            await client.close()


async def _crawl(client: BackendClient) -> dict[str, PageFile]:
    await client.wait_until_healthy("/health")
    files: dict[str, PageFile] = {}
    wanted, seen = ["/", _SERVICE_WORKER], {"/", _SERVICE_WORKER}
    for path in wanted:
        async with await client.send("GET", path, None, {"Accept-Encoding": "gzip"}) as response:
            body = await response.read()
        if path == "/" and (response.status, response.content_type) != (200, "text/html"):
            raise BackendError("it was built without one")
        if response.status == 200:
            files[path], mentioned = await in_thread(_parse, path, response, body)
            wanted += mentioned - seen
            seen |= mentioned
    files.pop(_SERVICE_WORKER, None)
    return files


def _parse(path: str, response: aiohttp.ClientResponse, body: bytes) -> tuple[PageFile, set[str]]:
    """Return a fetched file, and the paths that it mentions."""
    if response.headers.get("Content-Encoding") == "gzip":
        gzipped, body = body, gzip.decompress(body)
    else:
        gzipped = gzip.compress(body, compresslevel=4)
    headers = {name: response.headers[name] for name in _KEPT_HEADERS if name in response.headers}
    # A script may name a file relative to itself or to the page.
    names = {match[1].decode() for match in _MENTION.finditer(body)}
    paths = {urljoin(base, name) for name in names for base in ("/", path)}
    own = {p for p in paths if p.startswith("/") and not p.startswith("//")}
    return PageFile(gzipped, headers, xxhash.xxh3_64_hexdigest(body)), own
