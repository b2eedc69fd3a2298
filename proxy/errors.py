"""Failures that have a cause to tell the user."""

from typing import Any

KeyPath = tuple[str | int, ...]


class DealerError(Exception):
    """Shown as one message, never as a traceback."""


class SettingError(DealerError):
    """A mistake at one key of the configuration. The loader adds the file and line."""

    def __init__(self, path: KeyPath, message: str) -> None:
        super().__init__(message)
        self.path = path


class BackendError(DealerError):
    """A backend could not start, or did not answer one of the proxy's own calls."""


class BackendStatusError(BackendError):
    """A backend answered one of the proxy's own calls with a status other than 200."""

    def __init__(self, call: str, status: int) -> None:
        super().__init__(f"{call} answered {status}")
        self.status = status


class ApiError(DealerError):
    """A refusal that reaches the client in OpenAI's error shape."""

    def __init__(
        self, status: int, kind: str, message: str, headers: dict[str, str] | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.kind = kind
        self.headers = headers or {}

    def detail(self) -> dict[str, Any]:
        return {"code": self.status, "message": str(self), "type": self.kind}


def bad_request(message: str) -> ApiError:
    return ApiError(400, "invalid_request_error", message)


def shutting_down() -> ApiError:
    return ApiError(503, "unavailable_error", "the proxy is shutting down")
