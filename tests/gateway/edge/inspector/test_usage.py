"""The Usage view, from issuing a key to seeing its use."""

import re

import pytest
from playwright.sync_api import expect

from tests.gateway.edge.inspector.driving import button, visit
from tests.support.fake_vllm import fake_vllm_process
from tests.support.gateway import gateway
from tests.system.company import ADMIN, HI, bearer, chat, company_config

pytestmark = pytest.mark.outside


def test_an_admin_issues_a_key_sees_its_use_and_ends_it(page, tmp_path):
    def table(name):
        return page.get_by_role("region", name=name, exact=True)

    page.on("dialog", lambda dialog: dialog.accept())
    with fake_vllm_process(0.02) as engine, gateway(config=company_config(engine, str(tmp_path / "db"))) as server:
        visit(page, server.url, key=ADMIN)
        button(page, "Usage").click()
        expect(page.locator("#chart")).to_have_text("No tokens were used in this time.")
        page.get_by_label("Name", exact=True).fill("no spaces")
        button(page, "Issue").click()
        expect(page.locator("#outcome")).to_contain_text("The key was not issued: name: give up to 128 letters")
        page.get_by_label("Name", exact=True).fill("web")
        page.get_by_label("Team", exact=True).fill("search")
        page.get_by_label("Tokens a month").fill("100000")
        button(page, "Issue").click()
        key = page.get_by_label("The secret of web").input_value()
        button(page, "Done").click()

        tokens = chat(server, key).json()["usage"]["total_tokens"]
        expect(table("Tokens in all").get_by_role("row").last).to_have_text(f"search{tokens}")
        expect(page.locator(".bar").last).to_have_attribute("title", re.compile(f": {tokens} tokens$"))
        page.get_by_label("Group by").select_option("model")
        expect(table("Tokens in all").get_by_role("row").last).to_have_text(f"m{tokens}")

        body = {"model": "m", "messages": HI, "max_tokens": 1900, "stream": True, "user": "<b>ada</b>"}
        with server.http.stream("POST", "/v1/chat/completions", json=body, headers=bearer(key)) as stream:
            expect(table("Running requests")).to_contain_text("<b>ada</b>")
            table("Running requests").get_by_role("button").click()
            assert b"cancelled_by_admin" in stream.read()

        button(page, "Rotate web").click()
        rotated = page.get_by_label("The secret of web").input_value()
        page.get_by_label("API key").fill(rotated)
        expect(table("Budgets")).to_contain_text("100,000")
        expect(page.locator("#issuing")).to_be_hidden()
        expect(page.locator("#managed, #outcome")).to_have_text(["", ""])

        page.get_by_label("API key").fill(ADMIN)
        button(page, "Revoke web").click()
        expect(table("All keys")).not_to_contain_text("web")
        assert [chat(server, each).status_code for each in (key, rotated)] == [401, 401]
        page.set_viewport_size({"width": 320, "height": 640})
        assert page.evaluate("document.documentElement.scrollWidth") == 320
