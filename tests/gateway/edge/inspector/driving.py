"""What a user does on the inspector's page."""

from playwright.sync_api import expect


def visit(page, url, max_tokens=8):
    page.goto(url)
    page.get_by_label("Max tokens").fill(str(max_tokens))
    expect(page.get_by_role("button", name="Send")).to_be_enabled()


def send(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")


def ask(page, text):
    send(page, text)
    return last_answer(page)


def last_answer(page):
    expect(page.locator("#chat [aria-busy=true]")).to_have_count(0)
    return page.locator("#chat .pane").last


def token_texts(pane):
    return pane.locator(".token").all_text_contents()


def copied(page, pane, language):
    page.evaluate("navigator.clipboard.writeText('')")
    pane.get_by_role("button", name=f"Copy as {language}").click()
    while not (text := page.evaluate("navigator.clipboard.readText()")):
        pass
    return text
