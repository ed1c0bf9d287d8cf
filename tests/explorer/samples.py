"""Awkward inputs, and a small reader of pages."""

import base64
from html.parser import HTMLParser
from urllib.parse import urlencode

TOKEN = "the-operator-token"
SECRET = "MARKER-of-the-key"
ODD = "../a//b c#d?e=%2F&f+任务"
ATTACK = "\"'></pre></title><script>window.ran=1</script><img src=x onerror=window.ran=1>"
# Three pixels by two.
PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAMAAAACAQAAAAC1D1u3AAAADElEQVR4nGNgYGAAAAAEAAH2FzhVAAAAAElFTkSuQmCC"
)


class Html(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.elements, self._texts = [], []
        self.feed(markup)
        self.text = " ".join(" ".join(self._texts).split())

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))

    def handle_data(self, data):
        self._texts.append(data)

    def all(self, tag):
        return [attributes for name, attributes in self.elements if name == tag]

    def links(self, start):
        return [link["href"] for link in self.all("a") if link.get("href", "#").startswith(start)]

    def related(self, relation):
        return next((link["href"] for link in self.all("a") if link.get("rel") == relation), None)


async def read(site, address, status=200, /, **query):
    response = await site.client.get(address, params=query or None)
    assert response.status_code == status, Html(response.text).text
    return Html(response.text)


async def visit(page, site, path, /, **query):
    await page.goto(f"{site.base}{path}?{urlencode({**query, 'token': TOKEN})}")


async def follow(page, name):
    """Clicks the first link that has this in its name."""
    async with page.expect_navigation():
        await page.get_by_role("link", name=name).first.click()
