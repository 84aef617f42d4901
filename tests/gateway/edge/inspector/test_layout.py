"""Where things are on the screen: the scroll position, the card, other scripts than Latin, and a phone."""

import pytest
from playwright.sync_api import expect

from tests.gateway.edge.inspector.driving import (
    ask,
    branch,
    button,
    last_answer,
    script_answers,
    send,
    settle,
    token_texts,
)

pytestmark = pytest.mark.outside

TALL = "A line\n" * 9
SMALL_WINDOW = {"width": 800, "height": 500}
PHONE = {"width": 320, "height": 640}


def scroll_top(page):
    settle(page)
    return page.locator("#scroller").evaluate("scroller => scroller.scrollTop")


def scroll_by(page, pixels):
    page.locator("#scroller").evaluate("(scroller, pixels) => scroller.scrollBy(0, pixels)", pixels)
    return scroll_top(page)


def boxes(locator):
    """One for each line that the element is on, or each part that it is torn into."""
    return locator.evaluate("element => [...element.getClientRects()].map((box) => box.toJSON())")


@pytest.fixture
def tall_chat(unlocked):
    """Three turns, and the middle one is at the top of the window."""
    unlocked.set_viewport_size(SMALL_WINDOW)
    for text in (TALL, "Middle", TALL):
        ask(unlocked, text)
    unlocked.locator(".turn").nth(1).evaluate("turn => turn.scrollIntoView()")
    assert scroll_top(unlocked) > 200
    return unlocked


def test_the_view_stays_through_continue_a_branch_retry_and_the_arrows(tall_chat):
    turn, top = tall_chat.locator(".turn").nth(1), scroll_top(tall_chat)
    for act in (
        button(turn, "Continue").click,
        lambda: branch(tall_chat, turn.locator(".token").first),
        button(turn, "Retry").click,
        button(turn, "Earlier version").click,
        button(turn, "Earlier version").click,
        button(turn, "Later version").click,
    ):
        act()
        last_answer(tall_chat)
        assert scroll_top(tall_chat) == top


def test_the_view_follows_an_earlier_answer_that_grows(tall_chat):
    turn, top = tall_chat.locator(".turn").nth(1), scroll_top(tall_chat)
    tall_chat.get_by_label("Max tokens").fill("120")
    button(turn, "Continue").click()
    last_answer(tall_chat)
    assert scroll_top(tall_chat) > top
    expect(turn.locator(".token").last).to_be_in_viewport()
    expect(tall_chat.locator(".token").last).not_to_be_in_viewport()


def test_the_view_follows_new_text_except_while_the_reader_has_scrolled_up(unlocked):
    unlocked.set_viewport_size(SMALL_WINDOW)
    unlocked.get_by_label("Max tokens").fill("8000")
    send(unlocked, "Hello")
    tokens = unlocked.locator(".token")
    unlocked.wait_for_function("() => document.getElementById('scroller').scrollTop > 150")
    top = scroll_by(unlocked, -140)
    expect(tokens.nth(tokens.count() + 30)).to_be_attached()
    assert scroll_top(unlocked) == top

    end = scroll_by(unlocked, 10**6)
    unlocked.wait_for_function("end => document.getElementById('scroller').scrollTop > end + 50", arg=end)


def test_the_prompt_follows_typing_at_its_end_and_otherwise_stays(unlocked):
    def type_and_wait(text):
        unlocked.get_by_label("Message").fill(text)
        expect(unlocked.locator("#prompt [aria-busy=false] .tokens")).to_contain_text(text.split()[-1])

    button(unlocked, "Prompt").click()
    type_and_wait(TALL * 5 + "first")
    type_and_wait(TALL * 7 + "second")
    expect(unlocked.locator("#prompt .token").last).to_be_in_viewport()
    top = scroll_by(unlocked, -400)
    type_and_wait(TALL * 8 + "third")
    assert scroll_top(unlocked) == top > 0


def test_the_card_is_beside_a_word_whose_space_is_on_the_line_before(unlocked):
    script_answers(unlocked, {"one": [" wrapping"] * 30})
    tokens = ask(unlocked, "Hello").locator(".token").all()
    token = next(token for token in tokens if len(boxes(token)) == 2)
    token.focus()
    word, [card] = boxes(token)[1], boxes(unlocked.locator("#card"))
    assert 0 < card["top"] - word["bottom"] < 20
    assert card["left"] == pytest.approx(word["left"], abs=1)


def test_the_card_scrolls_with_its_token_and_closes_when_that_leaves_the_view(tall_chat):
    card = tall_chat.locator("#card")
    tall_chat.locator(".turn").nth(1).locator(".token").first.click()
    [before] = boxes(card)
    scroll_by(tall_chat, 20)
    assert boxes(card)[0]["top"] == pytest.approx(before["top"] - 20, abs=1)
    scroll_by(tall_chat, 100)
    expect(card).to_be_hidden()


def test_output_stays_text_and_a_character_of_many_tokens_is_shown_whole(unlocked):
    markup, characters = "<img src=x onerror=alert(1)>", ["你", "🇯🇵", "🇫🇷", "👍🏽", "👩‍🔬", "e\u0301"]
    script_answers(unlocked, {"one": [markup, *(bytes([byte]) for byte in "".join(characters).encode())]})
    pane = ask(unlocked, "Hello")
    slivers_then_whole = [text for each in characters for text in [""] * (len(each.encode()) - 1) + [each]]
    assert token_texts(pane) == [markup, *slivers_then_whole]
    pane.locator(".token").first.hover()
    expect(unlocked.locator("#card .row code")).to_have_text(markup.replace(" ", "·"))
    pane.locator(".token").nth(1).hover()
    expect(unlocked.locator("#card")).to_contain_text("token 2 ")


def test_arabic_letters_join_across_tokens(unlocked):
    word = "مستشفيات"
    script_answers(unlocked, {"one": [word, "\n", *(bytes([byte]) for byte in word.encode())]})
    tokens = ask(unlocked, "Hello").locator(".token")
    # Joined letters are narrower than lone ones, except in a font of fixed width.
    unlocked.locator(".tokens").evaluate("strip => (strip.style.fontFamily = 'DejaVu Sans')")
    whole, _, *parts = (boxes(token)[0] for token in tokens.all())
    letters = parts[1::2]
    width = max(box["right"] for box in letters) - min(box["left"] for box in letters)
    assert width == pytest.approx(whole["width"], rel=0.1)


def test_a_control_token_that_the_model_writes_is_boxed_whole_among_arabic(unlocked):
    script_answers(unlocked, {"one": ["ما", " هو", " Python", ("<|im_start|>", 1), ("...", 2026)]})
    control = ask(unlocked, "Hello").locator(".control")
    expect(control).to_have_text(["<|im_start|>"])
    assert len(boxes(control)) == 1


def test_on_a_phone_the_question_has_the_width_and_buttons_fit_a_finger(unlocked):
    unlocked.get_by_label("Compare with").select_option("two")
    unlocked.set_viewport_size(PHONE)
    ask(unlocked, "Why is the sky blue by day and red at dusk?")
    button(unlocked, "Retry").click()
    last_answer(unlocked)
    assert unlocked.locator(".asked p").bounding_box()["width"] > 0.9 * PHONE["width"]
    for each in unlocked.locator("button:visible").all():
        [box] = boxes(each)
        assert min(box["width"], box["height"]) >= 44, each.text_content()
        assert box["right"] <= PHONE["width"], each.text_content()
