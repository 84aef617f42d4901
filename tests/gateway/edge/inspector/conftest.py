import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.gateway.edge.inspector.driving import KEY, LIMITED_KEY, NARROW_KEY, visit
from tests.support.engines import MODEL
from tests.support.fake_vllm import fake_vllm_process
from tests.support.gateway import gateway

PATIENCE_MS = 120_000


# Playwright runs an event loop in the main thread, so it must be gone before any asyncio test starts.
@pytest.fixture(scope="module")
def window():
    """Tests share it, as it is slow to open. All that the page stores goes with its tab."""
    chromium = shutil.which("chromium")
    assert chromium, "these tests need `chromium` on PATH"
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])
        with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
            context.set_default_timeout(PATIENCE_MS)
            context.new_page()  # the window would close with its last tab
            yield context


@pytest.fixture
def page(window):
    """An uncaught exception, or anything that the page's security policy had to block, fails the test."""
    faults = []
    with window.new_page() as page:
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        yield page
    assert not faults


@pytest.fixture(scope="session")
def faked():
    """Two models on a fake engine that never ends a turn."""
    keys = [
        {"name": "tester", "key": KEY},
        {"name": "limited", "key": LIMITED_KEY, "requests_per_minute": 1},
        {"name": "narrow", "key": NARROW_KEY, "models": ["one"]},
    ]
    with fake_vllm_process(0.01) as engine:
        model = {"source": MODEL, "replicas": [{"backend": "vllm", "url": engine.url, "served_name": MODEL}]}
        models = [{"name": "one", "aliases": ["first"], **model}, {"name": "two", **model}]
        with gateway(config={"models": models, "keys": keys}) as running:
            yield running


@pytest.fixture
def unlocked(page, faked):
    visit(page, faked.url, key=KEY)
    return page
