"""The explorer in headless Chromium. Any console error fails a test, a breach of the security policy too."""

from urllib.parse import urlencode

from tests.explorer.samples import ATTACK, ODD, PNG, TOKEN


async def test_from_signing_in_to_a_task_by_treemap_and_keyboard(serve, page):
    asks = [("Count ferries", "easy"), ("Count ports", "hard"), ("Name ports", "hard")]
    site = await serve(*({"ask": ask, "facets": {"level": [level]}} for ask, level in asks))
    await page.goto(f"{site.base}/tasks")
    for token in ("wrong", TOKEN):
        await page.get_by_label("Operator token").fill(token)
        async with page.expect_navigation():
            await page.keyboard.press("Enter")
        assert await page.get_by_role("alert").count() == (token != TOKEN)
    assert await page.evaluate("document.cookie") == ""
    async with page.expect_navigation():
        await page.get_by_role("group", name="Tasks by level").get_by_role("link", name="hard").click()
    await page.keyboard.press("/")
    async with page.expect_navigation():
        await page.keyboard.type("count\n")
    async with page.expect_navigation():
        await page.get_by_role("list", name="Tasks").get_by_role("link").click()
    assert await page.inner_text("h1") == "Count ports"
    async with page.expect_navigation():
        await page.keyboard.press("]")
    assert await page.inner_text("h1") == "Name ports"


async def test_a_live_episode_gains_its_steps_and_reward_in_place(serve, page, tmp_path):
    (tmp_path / "image").mkdir()
    (tmp_path / "image" / "answer.txt").write_text("41\n")
    site = await serve({"image": str(tmp_path / "image")})
    episode = (await site.bay.start_episode("t0")).episode
    await page.goto(f"{site.base}/episode?id={episode}&token={TOKEN}")
    assert "Running" in await page.get_by_role("status").inner_text()
    await page.click("summary")

    await site.bay.call(episode, "edit", path="answer.txt", old_str="41", new_str="42")
    assert "42" in await page.inner_text("#steps .added")
    patch = b"--- a/answer.txt\n+++ b/answer.txt\n@@ -1 +1 @@\n-41\n+42\n"
    await site.bay.annotate_episode(episode, {}, {"patch.diff": patch, "screenshot.jpg": PNG})
    await site.bay.submit(episode)
    await page.get_by_role("status").get_by_text("Reward").wait_for()

    assert (await page.get_by_role("status").inner_text()).split() == ["Reward", "1"]
    assert await page.locator(".step h3").all_inner_texts() == ["edit", "submit"]
    assert "41" in await page.inner_text("#patch .removed")
    assert await page.evaluate("document.activeElement.matches('details[open] > summary')")
    assert await page.locator("[data-live]").count() == 0
    assert (
        await page.locator(".picture img").evaluate("img => img.decode().then(() => img.naturalWidth)") == 3
    )


async def test_hostile_text_stays_text_and_fits_a_phone_in_the_dark(serve, page, hostile_row):
    site = await serve(hostile_row)
    episode = (await site.bay.grade(ODD, ATTACK + "w" * 500, run="r" * 200)).episode
    await page.set_viewport_size({"width": 360, "height": 700})
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    await page.goto(f"{site.base}/?token={TOKEN}")
    light = await page.evaluate("getComputedStyle(document.body).backgroundColor")
    await page.emulate_media(color_scheme="dark")
    assert await page.evaluate("getComputedStyle(document.body).backgroundColor") != light
    for path, query in [
        ("/tasks", {}),
        ("/task", {"ref": ODD}),
        ("/task/file", {"ref": ODD, "path": "drawing.svg"}),
        ("/task/table", {"ref": ODD, "table": "订单 #?"}),
        ("/episode", {"id": episode}),
        ("/run", {"name": "r" * 200}),
    ]:
        await page.goto(f"{site.base}{path}?{urlencode(query)}")
        assert path in ("/run", "/tasks") or ATTACK in await page.inner_text("main")
        assert await page.evaluate("[window.ran, document.documentElement.scrollWidth]") == [None, 360], path
    async with page.expect_download():
        await page.evaluate(
            "to => location = to", "/task/raw?" + urlencode({"ref": ODD, "path": "page.html"})
        )
    assert all(url.startswith(site.base) for url in requested)
