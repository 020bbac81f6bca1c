"""`kvplane nodes`"""

import asyncio
import ssl

import aiohttp
import msgspec
from aiohttp.http import HttpProcessingError

from kvplane.app.settings.serving import NodesSettings
from kvplane.common.errors import UserError
from kvplane.common.terminal import aligned, print_json, print_lines
from kvplane.dataplane.protocol.node_list import Listed, NodeList

_TIMEOUT_S = 30
_HEADINGS = "name", "address", "state", "role", "revision", "running", "waiting", "KV used"
_TEXT_COLUMNS = 5


def run(settings: NodesSettings) -> int:
    nodes = _read(settings.url, *asyncio.run(_ask(settings)))
    if settings.json:
        for node in nodes:
            print_json(msgspec.to_builtins(node))
    elif nodes:
        print_lines(aligned([_HEADINGS, *map(_cells, nodes)], range(_TEXT_COLUMNS)))
        print_lines(f"{node.address} is unusable: {node.fault}" for node in nodes if node.fault)
    else:
        print("The router's --nodes gives no address.")
    return 0


async def _ask(settings: NodesSettings) -> tuple[int, bytes]:
    """The status and the body."""
    url = settings.url
    trust = settings.trust
    key = settings.bearer
    try:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=_TIMEOUT_S)) as session,
            session.get(
                f"{url}/nodes",
                headers={"authorization": f"Bearer {key.strip()}"} if key else None,
                allow_redirects=False,
                ssl=trust.to_tls().client_context(),
                server_hostname=trust.router_server_name,
            ) as response,
        ):
            return response.status, await response.read()
    except aiohttp.ClientConnectorCertificateError as error:
        raise UserError(
            f"Cannot trust {url}: {error.certificate_error}. Give its authority as "
            "--router-ca-certs, and the name in its certificate as --router-server-name."
        ) from None
    except (aiohttp.ClientError, ssl.SSLError, TimeoutError, ValueError) as error:
        if isinstance(error.__cause__, HttpProcessingError):
            raise UserError(
                f"{url} does not answer in HTTP/1.1. Give the HTTP port, not gRPC's."
            ) from None
        raise UserError(
            f"Cannot ask {url}: {str(error) or 'no answer in time'}. Check that the router is up, "
            "and that the URL has https:// if it has TLS."
        ) from None


def _read(url: str, status: int, body: bytes) -> list[Listed]:
    if status in (401, 403):
        raise UserError(
            f"{url} refuses the request. Give a valid key with --bearer, or a certificate with "
            "--router-certfile."
        )
    if status not in (200, 404):
        raise UserError(f"{url} answers with status {status}. Check the URL, or try again later.")
    try:
        return msgspec.json.decode(body, type=NodeList).nodes
    except (msgspec.DecodeError, UnicodeError):
        raise UserError(
            f"{url} is no router. Give the URL of `kvplane router`, not a node's or a gateway's."
        ) from None


def _cells(node: Listed) -> list[str]:
    def cell(value: str | float | None, form: str = "") -> str:
        return "-" if value in (None, "") else format(value, form)

    return [
        cell(node.name),
        node.address,
        node.state,
        cell(node.role),
        cell(node.revision),
        cell(node.running, ","),
        cell(node.waiting, ","),
        cell(node.kv_usage, ".0%"),
    ]
