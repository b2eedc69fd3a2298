"""How a command finds a running proxy, and talks to it."""

import http.client
import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from proxy.config.values import Address, items
from proxy.errors import ApiError, DealerError, SettingError

DEFAULT_URL = "http://127.0.0.1:8080"
_TIMEOUT = 30


class NotRunning(DealerError):
    """Nothing is listening at the address."""


@dataclass(frozen=True)
class ProxyClient:
    """Calls one proxy, blocking. Raises NotRunning, ApiError for a refusal, or DealerError."""

    url: str
    key: str | None = field(default=None, repr=False)

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.key}"} if self.key else {}

    def call(self, path: str, body: object = None) -> Any:
        """Send a GET, or a POST if there is a body, and return the JSON of the answer."""
        with self.open(path, body) as response:
            return self._parse(response.read())

    def stream(
        self, path: str, body: object = None, timeout: float | None = _TIMEOUT
    ) -> Iterator[Any]:
        """Yield the JSON value on each line of the answer, as it arrives."""
        with self.open(path, body, timeout) as response:
            pending = b""
            # Unlike readline, read1 tells a broken answer from a complete one.
            while chunk := response.read1():
                *lines, pending = (pending + chunk).split(b"\n")
                yield from (self._parse(line) for line in lines if line.strip())
            if pending.strip():
                yield self._parse(pending)

    @contextmanager
    def open(
        self, path: str, body: object = None, timeout: float | None = _TIMEOUT
    ) -> Iterator[http.client.HTTPResponse]:
        """Yield an unread 2xx answer, and hang up afterwards. `timeout` is the longest silence."""
        parts = urlsplit(self.url)
        kind = (
            http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        )
        headers = {name: os.fsencode(value) for name, value in self.headers.items()}
        method, data = "GET", None
        if body is not None:
            method, data = "POST", json.dumps(body).encode()
            headers["Content-Type"] = b"application/json"
        with closing(kind(parts.netloc, timeout=timeout)) as connection:
            with self._explained_failures():
                try:
                    connection.request(method, parts.path + path, data, headers)
                except ValueError:  # its message would repeat the key
                    raise DealerError("the API key or the URL has a control character") from None
                response = connection.getresponse()
                if response.status >= 300:
                    raise self._refusal(response)
            with closing(response):
                try:
                    yield response
                except (ConnectionResetError, TimeoutError, http.client.HTTPException) as error:
                    raise DealerError(f"lost the connection to {self.url}") from error

    @contextmanager
    def _explained_failures(self) -> Iterator[None]:
        try:
            yield
        except ConnectionRefusedError:
            raise NotRunning(
                f"nothing is listening at {self.url}; "
                "start `llama-dealer serve`, or name the proxy with --url or --config"
            ) from None
        except OSError as error:
            raise DealerError(f"cannot reach {self.url}: {error.strerror or error}") from None
        except http.client.HTTPException:
            raise self._not_a_proxy() from None

    def _refusal(self, response: http.client.HTTPResponse) -> DealerError:
        if response.getheader("Server") == "llama.cpp":  # it has the same port and error shape
            return DealerError(f"{self.url} is a llama-server, not a llama-dealer; use --url")
        try:
            error = json.loads(response.read(1 << 20))["error"]
            kind, message = str(error["type"]), str(error["message"])
        except (ValueError, LookupError, TypeError):
            return DealerError(f"{self.url} answered {response.status}; is it a llama-dealer?")
        if response.status == 401:
            what = "refused the API key" if self.key else "needs an API key"
            message = f"{self.url} {what}; give one in DEALER_API_KEY, --api-key or --config"
        return ApiError(response.status, kind, message)

    def _parse(self, data: bytes) -> Any:
        try:
            return json.loads(data)
        except ValueError:
            raise self._not_a_proxy() from None

    def _not_a_proxy(self) -> DealerError:
        return DealerError(f"what listens at {self.url} does not answer like a llama-dealer")


def find_proxy(
    env: Mapping[str, str], config: Path | None, url: str | None = None, key: str | None = None
) -> ProxyClient:
    """Return a client. What is given wins over the environment, and that over the configuration."""
    url = url or env.get("DEALER_URL")
    url = url and root_url(url)
    key = (key or env.get("DEALER_API_KEY") or "").strip() or None
    if url and key:
        return ProxyClient(url, key)
    try:
        own_url, own_key = _configured(env, config)
    except DealerError:
        if url:
            return ProxyClient(url)
        raise
    url = url or own_url
    # The configuration's key is for its own proxy, and must not travel to another address.
    is_own = own_url in (url, url.replace("//localhost:", "//127.0.0.1:"))
    return ProxyClient(url, key or (own_key if is_own else None))


def root_url(url: str) -> str:
    """Return the proxy's URL from an address that is bare, or copied from a client or a browser."""
    # A lone port means this machine, as in `listen`. The resolver would make an IP address of it.
    url = re.sub(r"^:?(?=\d+(?:/|$))", "127.0.0.1:", url.strip())
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or "@" in parts.netloc or " " in parts.netloc:
        raise DealerError(f"write the proxy's URL like {DEFAULT_URL}, with no user or password")
    path = parts.path.rstrip("/").removesuffix("/v1").removesuffix("/ui")
    return f"{parts.scheme}://{parts.netloc}{path}"


def _configured(env: Mapping[str, str], config: Path | None) -> tuple[str, str | None]:
    """Return the address and key of a proxy started with this file, in this environment."""
    given = {name: env.get(f"DEALER_{name.upper()}") for name in ("listen", "api_keys")}
    settings: dict[str, Any] = {name: value for name, value in given.items() if value}
    if config and (missing := [name for name in given if name not in settings]):
        settings |= _read_settings(env, config, missing)
    try:
        address = Address.parse(str(settings.get("listen") or DEFAULT_URL.removeprefix("http://")))
        return address.url, _strongest_key(items(settings.get("api_keys") or []))
    except (ValueError, TypeError):  # its message may repeat a key
        raise DealerError("listen or api_keys is malformed; see `llama-dealer check`") from None


def _strongest_key(entries: list[Any]) -> str | None:
    """Return the first admin key, or else the first key. Raises ValueError."""
    named = [entry if isinstance(entry, dict) else {"key": entry} for entry in entries]
    keys = [entry.get("key") for entry in sorted(named, key=lambda e: e.get("role") == "use")]
    if not all(key and isinstance(key, str) for key in keys):
        raise ValueError
    return next(iter(keys), None)


def _read_settings(env: Mapping[str, str], config: Path, names: list[str]) -> dict[str, Any]:
    """Read only these keys, so that a mistake elsewhere in the file hides no running proxy."""
    import yaml  # only here, since it adds to the start of every command

    from proxy.config.document import Document

    try:
        return dict(Document(config.read_text("utf-8-sig"), env).read(only=names))
    except OSError as error:
        cause = error.strerror
    except SettingError as error:
        cause = str(error)
    except (yaml.YAMLError, ValueError, TypeError):
        cause = "it is malformed (see `llama-dealer check`)"
    raise DealerError(f"cannot read the proxy's address and key from {config}: {cause}; use --url")
