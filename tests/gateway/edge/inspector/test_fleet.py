"""The Fleet view, before a gateway whose replicas fail and drain."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect

from tests.gateway.edge.inspector.driving import button, visit
from tests.gateway.edge.telemetry.watching import ask
from tests.gateway.edge.two_replicas import ADMIN_KEY, two_replicas

pytestmark = pytest.mark.outside


def test_an_admin_sees_a_wrong_key_and_a_drain_and_keeps_their_place(page):
    def row(name):
        return page.get_by_role("row").filter(has=page.get_by_role("rowheader", name=name, exact=True))

    with two_replicas() as fleet, ThreadPoolExecutor() as clients:
        visit(page, fleet.server.url, key="secret-of-bob")
        button(page, "Fleet").click()
        expect(page.locator("#fleet")).to_contain_text("only to an admin")
        page.get_by_label("API key").fill(ADMIN_KEY)
        expect(row("b").locator(".state")).to_have_text("down")
        expect(row("b")).to_contain_text("401: the engine refuses the gateway's key")

        page.set_viewport_size({"width": 320, "height": 640})
        table = page.get_by_role("region", name="Replicas of chat")
        table.evaluate("table => table.scrollTo(40, 0)")
        fleet.a.frozen = True
        try:
            reply = clients.submit(ask, fleet.server)
            expect(row("a")).to_contain_text("1/2")
            fleet.reload(a={"drain": True}, b={"checkpoint": "<b>new</b>"})
            expect(row("a").locator(".state")).to_have_text("draining")
        finally:
            fleet.a.frozen = False
        expect(row("a").locator(".state")).to_have_text("drained")
        expect(row("b")).to_contain_text("<b>new</b>")
        assert reply.result().is_success
        assert table.evaluate("table => table.scrollLeft") == 40
        assert page.evaluate("document.documentElement.scrollWidth") == 320
    expect(page.locator("#fleet")).to_have_text("The status cannot be read: the gateway cannot be reached")
