"""Every URL here is of a server that the test starts on loopback."""

import asyncio
import gzip
from contextlib import asynccontextmanager

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from kvplane.dataplane.frontend.errors import ApiError, Failure
from kvplane.dataplane.frontend.images import downloads
from kvplane.dataplane.images import limits
from support.pictures import SeeingFrontEnd, digests_of, drawn, image_part, saved, user

FILE = saved(drawn())
LISTED = "127.0.0.1"
SECRET = "signature=hush"


class Site:
    """It is listed by its address, and not by the name localhost."""

    def __init__(self):
        self.seen = []
        self.port = None

    def url(self, path, host=LISTED):
        return f"http://{host}:{self.port}/{path}?{SECRET}"

    async def answer(self, request):
        self.seen.append(request)
        match request.path.split("/")[1:]:
            case ["photo"] | ["hops", "0"]:
                return web.Response(body=FILE, content_type="text/plain")
            case ["hops", left]:
                return redirect(self.url(f"hops/{int(left) - 1}"))
            case ["away"]:
                return redirect(self.url("photo", host="localhost"))
            case ["to-a-file"]:
                return redirect("file:///photo.png")
            case ["compressed"]:
                return web.Response(body=gzip.compress(FILE), headers={"content-encoding": "gzip"})
            case ["large"]:
                return web.Response(body=FILE * 3)
            case ["endless" | "silent" | "cut" as kind]:
                response = web.StreamResponse()
                await response.prepare(request)
                while kind == "endless":
                    await response.write(FILE)
                if kind == "cut":
                    request.transport.close()
                await asyncio.Event().wait()
        return web.Response(status=404)


def redirect(url):
    return web.Response(status=302, headers={"location": url, "set-cookie": "a=b"})


@asynccontextmanager
async def a_site():
    site = Site()
    async with RawTestServer(site.answer, host=LISTED) as server:
        site.port = server.port
        yield site


def fetch(front_end, *paths, host=LISTED):
    """The submission or the error, and the requests that the site got."""

    async def run():
        async with a_site() as site:
            parts = [image_part(site.url(path, host)) for path in paths]
            try:
                result = await front_end.build(front_end.request({"messages": [user(*parts)]}))
            except ApiError as error:
                result = error
            return result, site.seen

    return asyncio.run(run())


@pytest.fixture(scope="module")
def front_end():
    return SeeingFrontEnd(allowed_media_domains=(LISTED,))


def test_a_listed_hosts_image_is_as_if_inline(front_end):
    submission, seen = fetch(front_end, "photo", "hops/3")
    assert digests_of(submission) == digests_of(front_end.ask(image_part(FILE))) * 2
    assert len(seen) == 5
    assert "fetching" in submission.prepared_ns


def test_nothing_is_fetched_by_default():
    error, seen = fetch(SeeingFrontEnd(), "photo")
    assert "--allowed-media-domains" in str(error)
    assert seen == []


@pytest.mark.parametrize("host", ["localhost", f"{LISTED}@localhost"])
def test_an_unlisted_host_gets_no_request(front_end, host):
    error, seen = fetch(front_end, "photo", host=host)
    assert "does not list localhost" in str(error)
    assert seen == []


@pytest.mark.parametrize(
    ("paths", "cause", "requests"),
    [
        (["away"], "does not list localhost", 1),
        (["to-a-file"], "not an http or https URL", 1),
        (["hops/4"], "redirected over 3 times", 4),
        (["photo", "absent"], "Image 2 cannot be fetched: 127.0.0.1 answers with status 404", 2),
        (["compressed"], "compresses it", 1),
        (["large"], "has over", 1),
        (["endless"], "has over", 1),
        (["cut"], "answer is broken", 1),
        (["photo"] * 9, "Image 4 takes the request's downloads over", 4),
    ],
)
def test_a_failure_names_its_cause_and_not_the_url(front_end, paths, cause, requests, monkeypatch):
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", 2 * len(FILE))
    monkeypatch.setattr(downloads, "MAX_FILE_BYTES_IN_ALL", 3 * len(FILE))
    monkeypatch.setattr(downloads, "TIMEOUT_S", 600)
    error, seen = fetch(front_end, *paths)
    assert error.failure is Failure.INVALID
    assert cause in str(error)
    assert SECRET not in str(error)
    assert len(seen) == requests


def test_a_silent_host_is_given_up(front_end, monkeypatch):
    monkeypatch.setattr(downloads, "TIMEOUT_S", 0.05)
    error, _ = fetch(front_end, "silent")
    assert "must come within 0.05 s" in str(error)


def test_nothing_is_taken_from_the_environment(front_end, monkeypatch, tmp_path):
    netrc = tmp_path / "netrc"
    netrc.write_text(f"machine {LISTED} login me password hush")
    monkeypatch.setenv("NETRC", str(netrc))

    async def run():
        async with a_site() as site, a_site() as proxy:
            monkeypatch.setenv("http_proxy", f"http://{LISTED}:{proxy.port}")
            monkeypatch.setenv("no_proxy", "")
            body = {"messages": [user(image_part(site.url("hops/1")))]}
            await front_end.build(front_end.request(body))
            return site.seen, proxy.seen

    seen, proxied = asyncio.run(run())
    assert (len(seen), proxied) == (2, [])
    assert not any(name in each.headers for each in seen for name in ("authorization", "cookie"))
