"""The proxy by itself. Names are resolved by a table here, and only our own loopback server is dialled."""

import socket
import ssl
from contextlib import asynccontextmanager, suppress
from functools import partial
from types import SimpleNamespace

import anyio
import pytest
from anyio.abc import SocketAttribute
from anyio.streams.tls import TLSStream
from hypothesis import given, settings
from hypothesis import strategies as st

from taskbay.sandboxes.allow_lists import MAX_REFUSED_HOSTS, AllowList, Refusal, Refusals, checked_entry
from taskbay.sandboxes.door.forwarding import serve
from taskbay.sandboxes.egress.proxy import Proxy
from tests.support import websites

PRIVATE = [
    *("127.0.0.2", "10.1.2.3", "172.16.0.1", "192.168.0.1", "169.254.169.254", "100.100.100.200", "0.0.0.0"),
    *(
        "192.0.0.192",
        "168.63.129.16",
        "224.0.0.1",
        "255.255.255.255",
        "::1",
        "::",
        "fe80::1",
        "fd00:ec2::254",
    ),
    *("fec0::1", "ff0e::1", "::ffff:10.0.0.1", "::10.0.0.1", "64:ff9b::a00:1", "2002:a00:1::", "2001::1"),
]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    (folder / "page").write_text("the page")
    with websites.serve(folder) as site:
        yield site


@pytest.fixture
def proxy(monkeypatch):
    """Any name leads to 127.0.0.1 unless `addresses` says otherwise. No other address can be dialled."""
    seen = SimpleNamespace(looked_up=[], dialled=[], addresses=["127.0.0.1"])
    connect = anyio.connect_tcp

    def look_up(host, *_, **__):
        seen.looked_up.append(host.decode())
        return [(0, 0, 0, "", (address, 0)) for address in seen.addresses]

    async def dial(address, port):
        seen.dialled.append(str(address))
        if str(address) != "127.0.0.1":
            raise ConnectionRefusedError
        return await connect(address, port)

    @asynccontextmanager
    async def client():
        listener = await anyio.create_tcp_listener(local_host="127.0.0.1")
        async with listener, anyio.create_task_group() as group:
            group.start_soon(serve, listener.listeners[0], partial(proxy.handle, None))
            with anyio.fail_after(60):
                async with await connect("127.0.0.1", listener.extra(SocketAttribute.local_port)) as stream:
                    yield stream
            group.cancel_scope.cancel()

    monkeypatch.setattr(
        "taskbay.sandboxes.egress.proxy.socket", SimpleNamespace(getaddrinfo=look_up, SOCK_STREAM=1)
    )
    monkeypatch.setattr(anyio, "connect_tcp", dial)
    seen.refusals = refusals = Refusals()
    proxy = Proxy(partial(refusals.add, tells_agent=True))
    proxy.allow(AllowList(["a.test", "*.wild.test", "127.0.0.1"]))
    seen.client, seen.allow = client, proxy.allow
    return seen


def refused_by(proxy):
    return proxy.refusals.info.get("refused_hosts", [])


async def rest_of(stream):
    data = b""
    with suppress(anyio.BrokenResourceError):
        async for piece in stream:
            data += piece
    return data.decode("latin-1")


async def ask(proxy, *requests):
    async with proxy.client() as stream:
        await stream.send("".join(requests).encode("latin-1"))
        await stream.send_eof()
        return await rest_of(stream)


def get(authority, host=None, scheme="http"):
    return f"GET {scheme}://{authority}/page HTTP/1.1\r\nHost: {host or authority}\r\n\r\n"


def connect(authority):
    return f"CONNECT {authority} HTTP/1.1\r\nHost: {authority}\r\n\r\n"


@asynccontextmanager
async def tunnel(proxy, authority):
    async with proxy.client() as stream:
        await stream.send(connect(authority).encode())
        assert (await stream.receive()).startswith(b"HTTP/1.1 200")
        yield stream


@pytest.mark.parametrize(
    ("entry", "plain"),
    [
        (" Mirror.Example. ", "mirror.example"),
        ("*.a.test", "*.a.test"),
        ("2001:DB8:0::1", "2001:db8::1"),
        ("10.0.0.0/8",) * 2,
    ],
)
def test_entries_are_normalised_as_in_harbor(entry, plain):
    assert checked_entry(entry) == plain


@pytest.mark.parametrize(
    "entry",
    [
        *(
            "",
            "*",
            "a.*.test",
            "*a.test",
            "*.10.0.0.1",
            "https://a.test",
            "a.test:443",
            "a.test/b",
            "10.0.0.1/8",
        ),
        *("[::1]", "fe80::1%eth0", "a_b.test", "-a.test", "a..test", "bücher.test"),
    ],
)
def test_a_bad_entry_is_named(entry):
    with pytest.raises(ValueError) as raised:
        checked_entry(entry)
    assert repr(entry) in str(raised.value)


def test_the_record_of_refusals_is_bounded():
    refusals = Refusals()
    for number in range(1000):
        refusals.add(Refusal(f"{number // 2}.test"), tells_agent=True)
    assert refusals.info["refused_hosts"] == [f"{number}.test" for number in range(MAX_REFUSED_HOSTS)]
    assert refusals.take_note().count("is not in allowed_hosts") == 3
    assert refusals.take_note() == ""


@pytest.mark.parametrize(
    "host", ["A.Test.", "x.wild.test", "x.y.wild.test", "127.0.0.1", "[::ffff:127.0.0.1]"]
)
async def test_an_allowed_host_is_reached(proxy, site, host):
    assert (await ask(proxy, get(f"{host}:{site.port}"))).endswith("\r\n\r\nthe page")
    assert proxy.dialled == ["127.0.0.1"]


@pytest.mark.parametrize("request_for", [get, connect])
@pytest.mark.parametrize(
    "host",
    ["wild.test", "xwild.test", "x.a.test", "a.test.evil.test", "127.0.0.2", "127.1", "2130706433", "0x7f.1"],
)
async def test_another_host_is_neither_looked_up_nor_dialled(proxy, request_for, host):
    answer = await ask(proxy, request_for(f"{host}:80"))
    assert answer.startswith(f"HTTP/1.1 403 {host} is not in allowed_hosts\r\n")
    assert (refused_by(proxy), proxy.looked_up, proxy.dialled) == ([host], [], [])


@pytest.mark.parametrize(
    "allowed", [AllowList(["a.test"]), AllowList(["a.test", "0.0.0.0/0", "::/0"]), AllowList(any_public=True)]
)
async def test_a_name_does_not_lead_to_a_private_address(proxy, allowed):
    proxy.allow(allowed)
    proxy.addresses = ["127.0.0.1", *PRIVATE]
    assert (await ask(proxy, get("a.test"))).startswith("HTTP/1.1 403 a.test has a private address")
    assert proxy.dialled == []


async def test_only_the_addresses_that_passed_are_dialled(proxy):
    proxy.allow(AllowList(["a.test", "10.1.0.0/16"]))
    proxy.addresses = ["2600::1", "10.2.0.1", "10.1.2.3", "1.2.3.4"]
    assert (await ask(proxy, connect("a.test:443"))).startswith("HTTP/1.1 502 a.test does not answer")
    assert (proxy.looked_up, proxy.dialled, refused_by(proxy)) == (
        ["a.test"],
        ["10.1.2.3", "1.2.3.4", "2600::1"],
        [],
    )


async def test_an_outage_is_told_and_kept_apart_from_refusals(proxy, monkeypatch):
    def fail(*_, **__):
        raise socket.gaierror

    monkeypatch.setattr("taskbay.sandboxes.egress.proxy.socket.getaddrinfo", fail)
    monkeypatch.setattr("taskbay.sandboxes.egress.proxy.getproxies_environment", dict)
    assert (await ask(proxy, connect("a.test:443"))).startswith("HTTP/1.1 502 a.test cannot be resolved\r\n")
    assert proxy.refusals.take_note() == "[network access failed: a.test cannot be resolved]"
    assert proxy.refusals.info == {"unreachable_hosts": ["a.test"]}
    monkeypatch.setattr("taskbay.sandboxes.egress.proxy.getproxies_environment", lambda: {"https": "own"})
    assert "does not use its own http_proxy" in await ask(proxy, get("a.test"))


async def test_a_silent_server_is_given_up_once_its_client_has_gone(proxy, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        async with proxy.client() as stream:
            await stream.send(get(f"a.test:{silent.getsockname()[1]}").encode())
            while not proxy.dialled:
                await anyio.sleep(0.01)
            monkeypatch.setattr("taskbay.sandboxes.egress.peers.IDLE_SECONDS", 0)
            await stream.send_eof()
            assert (await rest_of(stream)).startswith("HTTP/1.1 502 a.test gave no valid answer")


async def test_a_client_that_hangs_up_is_no_outage(site):
    class Gone:
        async def receive(self, _):
            await anyio.lowlevel.checkpoint()
            return get(f"127.0.0.1:{site.port}").encode()

        async def send(self, _):
            raise anyio.BrokenResourceError

    noted = []
    proxy = Proxy(noted.append)
    proxy.allow(AllowList(["127.0.0.1"]))
    await proxy.handle(None, Gone())
    assert noted == []


async def test_a_client_may_wait_for_leave_to_send_its_body(proxy):
    async def echo(client):
        async with client:
            assert b"Expect: 100-continue" in await client.receive()
            await client.send(b"HTTP/1.1 100 Continue\r\n\r\n")
            await client.send(b"HTTP/1.0 200 OK\r\n\r\n" + await client.receive())

    listener = await anyio.create_tcp_listener(local_host="127.0.0.1")
    async with listener, proxy.client() as stream, anyio.create_task_group() as group:
        group.start_soon(listener.serve, echo)
        head = f"PUT http://a.test:{listener.extra(SocketAttribute.local_port)}/ HTTP/1.1\r\nHost: a.test\r\n"
        await stream.send(f"{head}Expect: 100-continue\r\nContent-Length: 4\r\n\r\n".encode())
        assert (await stream.receive()).startswith(b"HTTP/1.1 100")
        await stream.send(b"body")
        await stream.send_eof()
        assert (await rest_of(stream)).endswith("\r\n\r\n4\r\nbody\r\n0\r\n\r\n")
        group.cancel_scope.cancel()


async def test_a_client_of_http_1_0_needs_no_host_header(proxy, site):
    answer = await ask(proxy, f"GET http://a.test:{site.port}/page HTTP/1.0\r\n\r\n")
    assert answer.endswith("\r\n\r\nthe page")


async def test_each_request_of_a_connection_is_checked(proxy, site):
    here = f"a.test:{site.port}"
    answer = await ask(proxy, get(here), get(here), get(here, host="other.test"), get(here))
    assert answer.count("the page") == 2
    assert answer.endswith("other.test cannot be asked for on a connection to a.test\n")
    assert (await ask(proxy, get(here), get("other.test"))).endswith("other.test is not in allowed_hosts\n")


async def test_plain_http_in_a_tunnel_is_checked_too(proxy, site):
    requests = [f"GET /page HTTP/1.1\r\nHost: {host}\r\n\r\n" for host in ("a.test", "x.wild.test")]
    answer = await ask(proxy, connect(f"a.test:{site.port}"), *requests)
    assert (answer.count("the page"), refused_by(proxy)) == (1, ["x.wild.test"])
    assert "400 This proxy carries only HTTP" in await ask(
        proxy, connect(f"a.test:{site.port}"), "SSH-2.0-x\r\n\r\n"
    )


async def test_a_body_arrives_with_one_framing(proxy, site):
    head = f"POST http://a.test:{site.port}/ HTTP/1.1\r\nHost: a.test\r\nProxy-Authorization: x\r\n"
    framing = "Content-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n5\r\nhello\r\n0\r\n\r\n"
    echo = (await ask(proxy, head, framing)).partition("\r\n\r\n")[2]
    assert echo == "Host Transfer-Encoding Connection hello"


@pytest.mark.parametrize(
    ("name", "refused"), [("a.test", []), ("x.wild.test", ["x.wild.test"]), (None, ["a.test"])]
)
async def test_tls_must_name_the_tunnels_host(proxy, site, name, refused):
    context = ssl.create_default_context(cadata=site.certificate)
    context.check_hostname = False
    async with tunnel(proxy, f"a.test:{site.tls_port}") as stream:
        try:
            secure = await TLSStream.wrap(
                stream, server_side=False, hostname=name, ssl_context=context, standard_compatible=False
            )
            await secure.send(b"GET /page HTTP/1.0\r\n\r\n")
            answer = await rest_of(secure)
        except ssl.SSLError as error:
            answer = error.reason
    assert answer.endswith("ALERT_ACCESS_DENIED" if refused else "the page")
    assert refused_by(proxy) == refused


async def test_the_proxy_checks_the_certificate_when_it_speaks_tls_itself(proxy, site, monkeypatch):
    request = get(f"a.test:{site.tls_port}", scheme="https")
    assert (await ask(proxy, request)).startswith("HTTP/1.1 502 a.test has a certificate that is not trusted")
    trusting = ssl.create_default_context(cadata=site.certificate)
    monkeypatch.setattr("taskbay.sandboxes.egress.proxy._certificates", lambda: trusting)
    assert (await ask(proxy, request)).endswith("the page")


async def test_a_new_list_closes_tunnels(proxy, site):
    context = ssl.create_default_context(cadata=site.certificate)
    async with tunnel(proxy, f"a.test:{site.tls_port}") as stream:
        await TLSStream.wrap(stream, hostname="a.test", ssl_context=context, standard_compatible=False)
        proxy.allow(AllowList())
        await rest_of(stream)  # The server would keep it open for good.
    assert "403" in await ask(proxy, connect(f"a.test:{site.tls_port}"))


async def test_an_endless_head_is_cut_off(proxy):
    async with proxy.client() as stream:
        await stream.send(b"GET http://a.test/" + b"x" * 70_000)
        assert (await stream.receive()).startswith(b"HTTP/1.1 431")


@settings(max_examples=60)
@given(data=st.data())
async def test_nothing_that_a_client_sends_is_a_failure(proxy, site, caplog, data):
    here = f"a.test:{site.port}"
    starts = [get(here), connect(here), connect(here) + "\x16\x03\x01\x00\x08\x01\x00\x00\x04abcd"]
    request = data.draw(st.sampled_from(starts))
    cut = data.draw(st.integers(0, len(request)))
    noise = data.draw(st.text("\x00\r\n :/@[]%.*\xffax", max_size=4))
    with pytest.MonkeyPatch.context() as patch:
        dial = anyio.connect_tcp
        patch.setattr(anyio, "connect_tcp", lambda address, port: dial(address, site.port))
        await ask(proxy, request[:cut] + noise + request[cut:])
    assert set(proxy.looked_up) <= {"a.test"}
    assert not caplog.records
