"""A whole episode whose sandbox is on a node, and whose proxy is in the server."""

import pytest

from taskbay.bay import Bay
from tests.harbor.tasks import play, write_task
from tests.support import websites

pytestmark = pytest.mark.anyio


async def test_an_episode_reaches_its_list_and_its_own_server(worker, base_image, private):
    (private / "page").write_text("42\n")
    write_task(private / "task", environment={"network_mode": "allowlist", "allowed_hosts": ["127.0.0.1"]})
    fetch = """python -c 'import sys, urllib.request as web; print(int(web.urlopen(sys.argv[1]).read()))'"""
    with websites.serve(private) as site:
        async with Bay.open(private / "task", sandbox="ray") as bay:
            view = await play(
                bay,
                f"{fetch} http://127.0.0.1:{site.port}/page > /tmp/own; {fetch} http://b.test/",
                "cd /tmp; python -m http.server >/dev/null 2>&1 &",
                "until (: </dev/tcp/127.0.0.1/8000); do sleep 0.2; done",
                f"{fetch} http://127.0.0.1:8000/own > answer",
            )
    assert (view.reward, view.info["refused_hosts"]) == (1, ["b.test"])
