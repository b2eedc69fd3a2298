"""Failures that have a cause to tell the user."""

from typing import Any

from proxy.records import Outcome

KeyPath = tuple[str | int, ...]
NO_RETRY = {"x-should-retry": "false"}  # the SDKs would only get the same answer again


class DealerError(Exception):
    """A failure that is shown as one message, never as a traceback."""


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
    """A failure that reaches the client in OpenAI's error shape, and is counted as `outcome`."""

    def __init__(
        self,
        status: int,
        kind: str,
        message: str,
        headers: dict[str, str] | None = None,
        outcome: Outcome = Outcome.REFUSED,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.kind = kind
        self.headers = headers or {}
        self.outcome = outcome

    def detail(self) -> dict[str, Any]:
        return {"code": self.status, "message": str(self), "type": self.kind}


def bad_request(message: str) -> ApiError:
    return ApiError(400, "invalid_request_error", message)


def not_found(message: str) -> ApiError:
    return ApiError(404, "not_found_error", message)


def forbidden(message: str) -> ApiError:
    return ApiError(403, "permission_error", message)


def backend_failed(message: str) -> ApiError:
    return ApiError(502, "server_error", message, outcome=Outcome.BACKEND_ERROR)


def cancelled(message: str) -> ApiError:
    """Return the error of a request that somebody ended. 499 is nginx's status for that."""
    return ApiError(499, "cancelled_error", message, NO_RETRY, Outcome.CANCELLED)


def shutting_down() -> ApiError:
    return ApiError(503, "unavailable_error", "the proxy is shutting down")
