"""Why a request failed, in terms that each API turns into its own status."""

from enum import Enum

from grpc import StatusCode

from kvplane.dataplane.protocol.submission import Outcome


class Failure(Enum):
    """The HTTP status, OpenAI error type and gRPC status of each."""

    INVALID = 400, "BadRequestError", StatusCode.INVALID_ARGUMENT
    UNAUTHENTICATED = 401, "AuthenticationError", StatusCode.UNAUTHENTICATED
    FORBIDDEN = 403, "PermissionDeniedError", StatusCode.PERMISSION_DENIED
    NOT_FOUND = 404, "NotFoundError", StatusCode.NOT_FOUND
    TOO_LARGE = 413, "BadRequestError", StatusCode.INVALID_ARGUMENT
    OVERLOADED = 429, "RateLimitError", StatusCode.RESOURCE_EXHAUSTED
    CANCELLED = 499, "CancelledError", StatusCode.CANCELLED
    INTERNAL = 500, "InternalServerError", StatusCode.INTERNAL
    UNAVAILABLE = 503, "ServiceUnavailableError", StatusCode.UNAVAILABLE
    EXPIRED = 504, "TimeoutError", StatusCode.DEADLINE_EXCEEDED

    def __init__(self, http_status: int, openai_type: str, grpc_status: StatusCode) -> None:
        self.http_status = http_status
        self.openai_type = openai_type
        self.grpc_status = grpc_status


FAILURE_OF = {
    Outcome.ABORTED: Failure.CANCELLED,
    Outcome.EXPIRED: Failure.EXPIRED,
    Outcome.REFUSED: Failure.INVALID,
    Outcome.SHED: Failure.OVERLOADED,
    Outcome.INTERRUPTED: Failure.UNAVAILABLE,
    Outcome.MOVED: Failure.UNAVAILABLE,
    Outcome.ERROR: Failure.INTERNAL,
}


class ApiError(Exception):
    def __init__(
        self,
        failure: Failure,
        message: str,
        *,
        param: str | None = None,
        request_id: str = "",
        retry_after_s: int | None = None,
    ) -> None:
        """`request_id` is given if the audit has the request."""
        super().__init__(message)
        self.failure = failure
        self.param = param
        self.request_id = request_id
        self.retry_after_s = retry_after_s or int(failure is Failure.UNAVAILABLE)

    @property
    def headers(self) -> dict[str, str]:
        headers = {"x-request-id": self.request_id, "retry-after": self.retry_after_s}
        return {name: str(value) for name, value in headers.items() if value}


def invalid(param: str | None, message: str) -> ApiError:
    return ApiError(Failure.INVALID, message, param=param)
