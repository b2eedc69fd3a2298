"""Parses values as people write them. Commands that must start fast use it: no pydantic here."""

import ipaddress
import json
import re
from typing import Any, NamedTuple

_UNIT_SECONDS = {"ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_DURATION_PART = re.compile(r"(\d+(?:\.\d+)?)\s*(ms|sec|min|[smhd])\s*")


def seconds(value: Any) -> Any:
    """Turn a duration like 1h30m into seconds. Plain numbers and other types pass through."""
    if not isinstance(value, str) or re.fullmatch(r"[\d.]+", value):
        return value
    if not value or _DURATION_PART.sub("", value):
        raise ValueError(f"{value!r} is not a duration; write it like 90s, 10m or 1h30m")
    return sum(float(n) * _UNIT_SECONDS[unit] for n, unit in _DURATION_PART.findall(value))


def items(value: Any) -> Any:
    """Turn `a, b` or a JSON list into a list. Anything but text passes through."""
    if not isinstance(value, str):
        return value
    if value.startswith("["):
        try:
            return json.loads(value)
        except ValueError:
            raise ValueError('write a list as a,b or as ["a", "b"]') from None
    return [item.strip() for item in value.split(",") if item.strip()]


def origin(text: str) -> str:
    """Return a web origin as a browser sends it."""
    if text == "*":
        return text
    match = re.fullmatch(
        r"([a-z][a-z0-9+.-]*)://([\w.-]+|\[[0-9a-f:]+\])(:\d{1,5})?/?", text.lower()
    )
    if not match:
        raise ValueError(
            "write each origin as scheme://host[:port], like https://chat.example.org, "
            "with no path and no * inside it"
        )
    usual_port = {"http": ":80", "https": ":443"}.get(match[1])
    return f"{match[1]}://{match[2]}{'' if match[3] in (None, usual_port) else match[3]}"


class Address(NamedTuple):
    """A host and port to listen on."""

    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        match = re.fullmatch(r"(?:\[(.+)\]:|([^:/\s]*):)?(\d{1,5})", text)
        if not match or int(match[3]) > 65535:
            raise ValueError(f"{text!r} is not an address; write it like 127.0.0.1:8080")
        return cls(match[1] or match[2] or "127.0.0.1", int(match[3]))

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host.lower() == "localhost"

    @property
    def url(self) -> str:
        """The URL at which a client on this machine reaches the address."""
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        return f"http://[{host}]:{self.port}" if ":" in host else f"http://{host}:{self.port}"
