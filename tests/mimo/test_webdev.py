import base64
import io
import select
import socket
import ssl
import subprocess
import tarfile
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import AsyncMock

import pytest
from pydantic import ValidationError

from taskbay.adapters.mimo.kinds.base import unpack_work
from taskbay.adapters.mimo.kinds.webdev import DIMENSIONS, Webdev, grading_text, parse_verdict
from taskbay.adapters.mimo.options import MimoOptions
from taskbay.adapters.mimo.webdev import outside, render
from taskbay.grading.faults import Fault, GradingError
from taskbay.model import InfraError, Key, Submission, Task, Unscored
from taskbay.sandboxes.base import CpuUse
from taskbay.sandboxes.usage import CpuMeter
from tests.support import machine
from tests.support.judge import fake_judge, text_of
from tests.support.mimo_play import require_browser

VERDICT = {**dict.fromkeys(DIMENSIONS, 0.5), "whitespace": 7, "premium_assets": 0.1, "reason": "fair"}
TASK = Task(id="tea", title="Tea", brief="A tea shop", image="any")
RED, GREEN, BLUE = (1, 0, 0), (0, 1, 0), (0, 0, 1)


@pytest.fixture
def chromium(monkeypatch):
    require_browser()
    monkeypatch.setattr("taskbay.adapters.mimo.webdev.render.PACE", 0.15)


@pytest.fixture
def red_page(chromium, monkeypatch):
    """The picture that every site renders as, for tests of what follows the browser."""
    from PIL import Image

    Image.new("RGB", (40, 30), "red").save(jpeg := io.BytesIO(), "JPEG")
    rendering = render.Rendering(screenshot=jpeg.getvalue(), small_screenshot=jpeg.getvalue(), info={})
    monkeypatch.setattr(render, "render", AsyncMock(return_value=rendering))
    return rendering.screenshot


def tar(files, links=()):
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w") as archive:
        for name, text in files.items():
            member = tarfile.TarInfo(f"./{name}")
            member.size = len(text.encode())
            archive.addfile(member, io.BytesIO(text.encode()))
        for name, target in dict(links).items():
            member = tarfile.TarInfo(name)
            member.type, member.linkname = tarfile.SYMTYPE, target
            archive.addfile(member)
    return stream.getvalue()


def cut_sparse_header():
    """Found by fuzzing: tarfile raises IndexError on it."""
    header = bytearray(tarfile.TarInfo("a").tobuf(tarfile.GNU_FORMAT))
    header[148:157], header[482] = b" " * 8 + tarfile.GNUTYPE_SPARSE, 1
    header[148:155] = b"%06o\0" % sum(header)
    return bytes(header)


def huge_header():
    member = tarfile.TarInfo("index.html")
    member.size = 2**29
    return member.tobuf()


async def grade(page, files=(), replies=(VERDICT,), **options):
    archive = tar({"index.html": f"<!doctype html>{page}", **dict(files)})
    with fake_judge(*replies) as server:
        kind = Webdev(None, MimoOptions(**server.options, judge_tries=1, **options))
        outcome = await kind.grade(TASK, Key(), Submission(files={"dist.tar": archive}), None)
    return outcome, server.requests


def picture(outcome):
    from PIL import Image

    return Image.open(io.BytesIO(outcome.files["screenshot.jpg"]))


def colour(outcome, x, y):
    return tuple(round(channel / 255) for channel in picture(outcome).getpixel((x, y)))


def failures(outcome):
    return {asset["url"]: asset["why"] for asset in outcome.info["failed_assets"]}


@contextmanager
def web_server(pages, tls=None):
    """Serves CSS by path, or a redirect where the value is a URL. Gives its address and the paths asked."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            page = pages.get(self.path, "")
            moved = page.startswith(("/", "http:", "file:"))
            self.send_response(302 if moved else 200 if page else 404)
            self.send_header(*(("Location", page) if moved else ("Content-Type", "text/css")))
            self.end_headers()
            self.wfile.write(page.encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}", asked
        finally:
            server.shutdown()


async def test_a_site_is_rendered_whole_and_judged(chromium):
    page = """<script src="https://cdn.tailwindcss.com"></script>
        <script>tailwind.config = {theme: {extend: {colors: {brand: "#f00"}}}}</script>
        <div class="h-[3000px] bg-brand"></div><div id="late" class="h-96 transition duration-[99s]"></div>
        <img src="gone.png" hidden><img src="https://pictures.invalid/tea.jpg" hidden>
        <script type="module" src="js/a b.js"></script><script>alert("hello"); oops()</script>"""
    reveal = """new IntersectionObserver(([seen]) => {
        if (seen.isIntersecting) seen.target.style.background = "#00f"
    }).observe(document.getElementById("late")); document.getElementById("late").style.transition = "none"
    """
    outcome, [request] = await grade(page, {"js/a b.js": reveal})
    assert outcome.reward == 0.4
    assert picture(outcome).size == (1440, 3384)
    assert (colour(outcome, 700, 2000), colour(outcome, 700, 3200)) == (RED, BLUE)
    assert failures(outcome) == {
        "/gone.png": "not in dist/",
        "https://pictures.invalid/tea.jpg": "pictures.invalid is not in allow_hosts",
    }
    assert outcome.info["page_errors"] == ["oops is not defined"]
    assert (outcome.info["judge_model"], outcome.info["dimensions"]["whitespace"]) == ("fake", 1)
    image = request["messages"][0]["content"][0]["image_url"]["url"]
    assert base64.b64decode(image.partition(",")[2]) == outcome.files["screenshot.jpg"]
    assert "A tea shop" in text_of(request)


async def test_a_page_reaches_no_service_and_no_file_even_without_bubblewrap(chromium, tmp_path, monkeypatch):
    monkeypatch.setattr(render, "confinement", lambda _: ())
    (tmp_path / "host.css").write_text("body { background: red !important }")
    with socket.create_server(("127.0.0.1", 0)) as tcp, socket.socket(type=socket.SOCK_DGRAM) as udp:
        udp.bind(("127.0.0.1", 0))
        stream, datagram = (f"127.0.0.1:{server.getsockname()[1]}" for server in (tcp, udp))
        page = f"""<body style="background: #0f0"><link rel="stylesheet" href="file://{tmp_path}/host.css">
            <link rel="stylesheet" href="/..%2f..{tmp_path}/host.css"><img src="http://{stream}/image">
            <link rel="preconnect" href="http://{stream}"><iframe src="http://{stream}/frame"></iframe>
            <script type="speculationrules">{{"prefetch": [{{"urls": ["http://{stream}/"]}}]}}</script>
            <script>
            fetch("http://{stream}/post", {{method: "POST"}}); navigator.sendBeacon("http://{stream}/beacon");
            new WebSocket("ws://{stream}/"); new WebTransport("https://{datagram}/"); open("http://{stream}/");
            new Worker("worker.js"); new SharedWorker("worker.js");
            const turn = {{urls: "turn:{stream}?transport=tcp", username: "u", credential: "p"}};
            const peer = new RTCPeerConnection({{iceServers: [{{urls: "stun:{datagram}"}}, turn]}});
            peer.createDataChannel("d"); peer.setLocalDescription();
            onload = () => setTimeout(() => {{ location = "http://{stream}/away"; }}, 100);
            throw Error("all were tried");
            </script>"""
        worker = f'fetch("http://{stream}/worker"); new WebSocket("ws://{stream}/worker")'
        outcome, _ = await grade(page, {"worker.js": worker})
        assert select.select([tcp, udp], [], [], 0)[0] == []
    assert "all were tried" in outcome.info["page_errors"]
    assert colour(outcome, 900, 700) == GREEN
    assert {f"ws://{stream}/", f"http://{stream}/image"} <= failures(outcome).keys()


async def test_an_allowed_host_gives_assets_but_not_the_page_itself(chromium):
    with web_server({"/old.css": "/new.css", "/new.css": "body { background: #00f }"}) as (host, asked):
        page = f"""<link rel="stylesheet" href="http://{host}/old.css">
            <script src="https://unpkg.com/@tailwindcss/browser@4"></script><p class="h-96 bg-[#f00]">
            <style type="text/tailwindcss">@import "tailwindcss"; @theme {{ --color-tea: #abc; }}</style>
            <meta http-equiv="refresh" content="0; url=http://{host}/finer-site">"""
        outcome, _ = await grade(page, allow_hosts=host)
    assert (colour(outcome, 700, 200), colour(outcome, 700, 800)) == (RED, BLUE)
    assert asked == ["/old.css", "/new.css"]


async def test_neither_a_redirect_a_name_nor_a_wildcard_leads_to_a_private_host():
    with web_server({"/": "secret"}) as (private, asked):
        port = private.partition(":")[2]
        with web_server({"/hop": f"http://{private}/", "/file": "file:///x", "/loop": "/loop"}) as (host, _):
            for allowed, url, why in [
                ([host], f"{host}/hop", "not in allow_hosts"),
                ([host, f"*:{port}"], f"{host}/hop", "not a public host"),
                ([host, "*"], f"{host}/file", "not in allow_hosts"),
                ([host], f"{host}/loop", "too many redirects"),
                ([host], f"{host}/gone", "HTTP 404"),
                (["*", "127.0.0.1"], private, "not in allow_hosts"),
                ([f"localhost:{port}"], f"localhost:{port}", "not a public host"),
            ]:
                with pytest.raises(outside.FetchError, match=why):
                    await outside.Outside(allowed).get(f"http://{url}", "test")
    assert asked == []


async def test_a_certificate_is_checked_against_the_name_and_not_the_pinned_address(tmp_path, monkeypatch):
    key, certificate = tmp_path / "key", tmp_path / "certificate"
    request = [
        "req",
        "-x509",
        "-nodes",
        "-newkey",
        "ed25519",
        "-subj",
        "/CN=test",
        "-addext",
        "subjectAltName=DNS:localhost",
    ]
    openssl = machine.require_program("openssl")
    subprocess.run([openssl, *request, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    monkeypatch.setattr(outside, "_certificates", lambda: ssl.create_default_context(cafile=certificate))
    monkeypatch.setattr(outside, "is_public", lambda _: True)
    with web_server({"/": "p {}"}, tls) as (address, _):
        name = address.replace("127.0.0.1", "localhost")
        fetcher = outside.Outside([name, address])
        assert await fetcher.get(f"https://{name}/", "test") == outside.Asset(b"p {}", "text/css")
        with pytest.raises(outside.FetchError, match="unreachable"):
            await fetcher.get(f"https://{address}/", "test")


def test_bubblewrap_hides_the_hosts_files(chromium, tmp_path):
    machine.require_program("bwrap")
    *confined, _ = render.confinement(render.program(MimoOptions()))
    seen = [
        subprocess.run([*confined, "/bin/test", "-e", path]).returncode == 0 for path in ("/usr", tmp_path)
    ]
    assert seen == [True, False]


def test_which_addresses_are_public():
    private = ["10.0.0.1", "100.64.0.1", "0.0.0.0", "::1", "fe80::1", "::ffff:10.0.0.1", "64:ff9b::a00:1"]
    assert [address for address in [*private, "1.2.3.4"] if outside.is_public(address)] == ["1.2.3.4"]


async def test_a_redirect_to_an_endless_page_in_old_tailwind_is_cut_and_shrunk(chromium, monkeypatch):
    monkeypatch.setattr("taskbay.adapters.mimo.webdev.render.PACE", 0)
    old = "https://cdn.jsdelivr.net/npm/tailwindcss@2.2.19/dist/tailwind.min.css"
    home = (
        f'<!doctype html><link rel="stylesheet" href="{old}"><body class="bg-blue-700" style="height: 9e6px">'
    )
    redirect = '<meta http-equiv="refresh" content="0; url=home/">'
    outcome, requests = await grade(redirect, {"home/index.html": home}, replies=[413, VERDICT])
    assert (outcome.reward, len(requests), outcome.info["shrunk_for_judge"]) == (0.4, 2, True)
    assert picture(outcome).height in range(4000, 4097)
    assert colour(outcome, 9, 3990) == BLUE
    assert outcome.info["tailwind_stand_ins"] == [old]


async def test_the_screenshot_is_kept_in_an_outage(red_page):
    outcome, _ = await grade("", replies=[503])
    assert isinstance(outcome, Unscored)
    assert colour(outcome, 9, 9) == RED


async def test_a_page_that_derails_the_judge_scores_0(red_page):
    def reply(request):
        image = request["messages"][0]["content"][0]["image_url"]["url"]
        return "Roses are red." if base64.b64decode(image.partition(",")[2]) == red_page else VERDICT

    outcome, _ = await grade("", replies=[reply])
    assert (outcome.reward, outcome.info["no_verdict"], colour(outcome, 9, 9)) == (0, True, RED)


@pytest.mark.parametrize(("is_starved", "fault"), [(False, Fault.TIMED_OUT), (True, Fault.STARVED)])
async def test_a_page_that_hangs_is_told_from_one_that_is_starved(chromium, monkeypatch, is_starved, fault):
    monkeypatch.setattr(CpuMeter, "read", AsyncMock(return_value=CpuUse(0, is_starved)))
    with pytest.raises(GradingError, match="the page did not finish in 1 s") as failure:
        await grade("<script>for (;;);</script>", render_timeout_seconds=1)
    assert failure.value.fault is fault


async def test_a_page_that_crashes_its_renderer_gets_no_verdict(chromium, monkeypatch):
    monkeypatch.setattr(render, "SWITCHES", (*render.SWITCHES, "--js-flags=--max-old-space-size=16"))
    with pytest.raises(GradingError, match="broke the browser") as failure:
        await grade("<script>for (const all = [];;) all.push(Array(9999).fill({}))</script>")
    assert failure.value.fault is Fault.NO_VERDICT


async def test_a_browser_that_does_not_start_is_no_score(chromium):
    with pytest.raises(InfraError, match="did not start"):
        await grade("<p>fine", browser=machine.require_program("false"))


@pytest.mark.parametrize(
    ("archive", "reason"),
    [
        (b"", "no dist/index.html"),
        (tar({"app/index.html": "x"}), "no dist/index.html"),
        (tar({}, {"index.html": __file__}), "no dist/index.html"),
        (tar({}, {"index.html": "index.html"}), "no dist/index.html"),
        (b"no archive", "cannot be read"),
        (cut_sparse_header(), "cannot be read"),
        (huge_header(), "holds over"),
    ],
    ids=["absent", "nested", "link to the host", "loop", "damaged", "cut", "huge"],
)
async def test_a_site_with_no_first_page_is_not_rendered(archive, reason):
    with pytest.raises(GradingError, match=reason) as failure:
        await render.render(archive, MimoOptions())
    assert failure.value.fault is (Fault.WRONG_ANSWER if "index" in reason else Fault.NO_VERDICT)


def test_links_within_the_site_work_and_nothing_leads_out(chromium, tmp_path):
    from taskbay.adapters.mimo.webdev.worker import site_asset

    (tmp_path / "host.css").write_text("secret")
    links = {"now": "v2", "index.html": "now/a.html", "up": "..", "root": str(tmp_path)}
    unpack_work(tar({"v2/a.html": "hi"}, links), tmp_path / "dist")
    assert site_asset(tmp_path / "dist", "/") == outside.Asset(b"hi", "text/html")
    for folder in ("/..", "/up", "/root", f"/{tmp_path}", "/\0", "/a" * 9999):
        with pytest.raises(outside.FetchError, match="not in dist"):
            site_asset(tmp_path / "dist", f"{folder}/host.css")


@pytest.mark.parametrize("fault", [{"whitespace": None}, {"premium_assets": "good"}])
def test_a_dimension_without_a_number_is_no_verdict(fault):
    with pytest.raises(ValueError):
        parse_verdict({**VERDICT, **fault})


async def test_what_is_missing_is_said_before_the_start(chromium, tmp_path):
    async def obstacle(**options):
        kind = Webdev(None, MimoOptions(judge_model="m", judge_api_key="k", **options))
        return await kind.obstacle(TASK, AsyncMock(**{"obstacle.return_value": None}))

    assert await obstacle() is None
    for option in ("browser", "tailwind_v3", "tailwind_v4"):
        assert f"option {option}" in await obstacle(**{option: tmp_path / "absent"})


def test_allowed_hosts_are_bare_names():
    assert MimoOptions(allow_hosts="A.test, *.b.test").allow_hosts == ("a.test", "*.b.test")
    with pytest.raises(ValidationError, match="no scheme or path"):
        MimoOptions(allow_hosts=["https://a.test/"])


def test_the_grading_text_gives_each_share():
    assert grading_text().count("| 6.7% |") == 5
    assert grading_text().count("| 33.3% |") == 2
