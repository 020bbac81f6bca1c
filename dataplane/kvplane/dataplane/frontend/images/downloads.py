"""Fetches images from the hosts that the operator lists, and from no other.

Each hop of a redirect is checked just before it is sent. No proxy, credential or cookie is taken
from anywhere, and nothing is decompressed. A URL may hold a secret, so a message has only its host.
"""

import asyncio
from collections.abc import Collection
from types import TracebackType

import aiohttp

from kvplane.dataplane.images.limits import MAX_FILE_BYTES_IN_ALL, ImageError, check_file_size

TIMEOUT_S = 15.0  # for all of a request's images
MOST_REDIRECTS = 3

SEND_INLINE = "Send it inline, as a data: URL with base64"
_HEADERS = {
    "accept": "image/png, image/jpeg, image/webp",
    "accept-encoding": "identity",
    "user-agent": "kvplane",
}


class Downloads:
    """Those of one request."""

    def __init__(self, hosts: Collection[str]) -> None:
        self._session = aiohttp.ClientSession(
            headers=_HEADERS,
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            trust_env=False,
            middlewares=[_only_to(hosts)],
        )
        self._deadline = asyncio.get_running_loop().time() + TIMEOUT_S
        self._bytes = 0

    async def __aenter__(self) -> "Downloads":
        return self

    async def __aexit__(self, kind: object, error: object, where: TracebackType | None) -> None:
        await self._session.close()

    async def get(self, url: str) -> bytes:
        try:
            async with (
                asyncio.timeout_at(self._deadline),
                self._session.get(url, max_redirects=MOST_REDIRECTS + 1) as response,
            ):
                return await self._body(response)
        except TimeoutError:
            why = f"a request's images must come within {TIMEOUT_S:g} s"
        except aiohttp.TooManyRedirects:
            why = f"it is redirected over {MOST_REDIRECTS} times"
        except aiohttp.RedirectClientError:
            why = "it is redirected to what is not an http or https URL"
        except aiohttp.ClientSSLError:
            why = "its host's certificate is not trusted, or TLS failed"
        except aiohttp.ClientConnectorError:
            why = "its host cannot be reached"
        except ValueError:
            why = "its URL is not valid"
        except (aiohttp.ClientError, OSError):
            why = "its host's answer is broken"
        raise _not_fetched(why)

    async def _body(self, response: aiohttp.ClientResponse) -> bytes:
        if response.status != 200:
            raise _not_fetched(f"{response.url.host} answers with status {response.status}")
        if response.headers.get("content-encoding", "identity").lower() != "identity":
            raise _not_fetched(f"{response.url.host} compresses it, though it was asked not to")
        check_file_size(response.content_length or 0)
        body = bytearray()
        async for piece in response.content.iter_any():
            body += piece
            check_file_size(len(body))
            self._bytes += len(piece)
            if self._bytes > MAX_FILE_BYTES_IN_ALL:
                why = f"takes the request's downloads over {MAX_FILE_BYTES_IN_ALL} bytes"
                raise ImageError(f"{why}. Send fewer images, or smaller ones.")
        return bytes(body)


def _only_to(hosts: Collection[str]) -> aiohttp.ClientMiddlewareType:
    async def check(
        request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        host = request.url.raw_host or ""
        if host not in hosts:
            raise _not_fetched(f"--allowed-media-domains does not list {host[:253]}")
        return await send(request)

    return check


def _not_fetched(why: str) -> ImageError:
    return ImageError(f"cannot be fetched: {why}. {SEND_INLINE}.")
