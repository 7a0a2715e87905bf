"""The playground, in headless Chromium."""

import base64
import shutil

import pytest

from lown.demo import PROMPT
from lown.demo.scenes import make_scene
from lown.server.playground import SCENES
from tests.helpers import answer, demo_request, scene
from tests.server.servers import PATIENCE, png, wait_until
from tests.server.vocabulary import respelled

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=1000 * PATIENCE)

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser"])), None)
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium on PATH")

HAND_OVER = """([kind, encoded]) => {
  const bytes = Uint8Array.from(atob(encoded), (letter) => letter.charCodeAt(0));
  const data = new DataTransfer();
  data.items.add(new File([bytes], "picture.png", { type: "image/png" }));
  const event = kind === "drop"
    ? new DragEvent(kind, { dataTransfer: data })
    : new ClipboardEvent(kind, { clipboardData: data });
  document.dispatchEvent(event);
}"""


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def visit(browser):
    """Opens a server's page. No script may fail, and nothing may come from elsewhere."""
    page = browser.new_page()
    faults = []
    page.on("pageerror", lambda error: faults.append(error))

    def open_page(server):
        own = (server.url, "data:")
        page.on("request", lambda sent: sent.url.startswith(own) or faults.append(sent.url))
        page.goto(server.url)
        return page

    yield open_page
    page.close()
    assert faults == []


def ask(page):
    page.get_by_role("button", name="Ask").click()


def upload(page, content):
    file = {"name": "picture.png", "mimeType": "image/png", "buffer": content}
    page.get_by_label("Choose a file").set_input_files(file)
    wait_for_picture(page, content)


def wait_for_picture(page, content):
    uri = f"data:image/png;base64,{base64.b64encode(content).decode()}"
    expect(page.locator("#picture")).to_have_attribute("src", uri)


def check_panel(page, panel, result):
    cost = f"{result.cost.full_forwards} FULL + {result.cost.text_forwards} TEXT-ONLY"
    expect(page.locator(f"#{panel} .cost")).to_contain_text(cost)
    assert page.locator(f"#{panel} .answer").text_content() == result.text


def test_a_scene_beside_the_baseline(server, visit, demo):
    picture = make_scene("test", 0, SCENES[1]).draw()
    result = demo.generate(PROMPT, [picture])
    page = visit(server)
    page.get_by_role("button", name="Scene:").nth(1).click()
    page.get_by_label("Slow down").uncheck()
    page.get_by_label("Compare with the baseline").check()
    ask(page)
    check_panel(page, "lown", result)
    check_panel(page, "baseline", demo.generate(PROMPT, [picture], policy="baseline"))

    full = {place for step in result.trace if step.route == "full" for place in step.positions}
    words = [demo.tokenizer.decode([token]) for token in result.tokens]
    marked = [text.strip() for text in page.locator("#lown .answer .full").all_text_contents()]
    assert marked == [word for place, word in enumerate(words) if place in full]
    assert 0 < len(marked) < len(words)


def test_an_error_and_then_pictures_of_ones_own(server, visit, demo):
    page = visit(server)
    page.get_by_label("Slow down").uncheck()
    upload(page, b"not a picture")
    ask(page)
    expect(page.get_by_role("alert")).to_contain_text("not an image")

    upload(page, png(scene(0)))
    ask(page)
    check_panel(page, "lown", answer(demo, demo_request(0)))
    expect(page.get_by_role("alert")).to_be_hidden()
    for index, kind in enumerate(["drop", "paste"], 1):
        page.evaluate(HAND_OVER, [kind, base64.b64encode(png(scene(index))).decode()])
        wait_for_picture(page, png(scene(index)))


def test_markup_in_an_answer_stays_text(serve, visit, demo_copy):
    script = "<script>window.ran=true</script><b>bold</b>"
    model = respelled(demo_copy, {"corner": script})
    page = visit(serve(model))
    upload(page, png(scene(0)))
    expect(page.locator("#scenes")).to_be_hidden()
    ask(page)
    expected = answer(model, demo_request(0))
    assert script in expected.text
    # While it fills in, and once it has ended.
    expect(page.locator("#lown .answer")).to_contain_text(script)
    check_panel(page, "lown", expected)
    assert page.locator(".answer script, .answer b").count() == 0
    assert page.evaluate("window.ran") is None


def test_the_key_by_keyboard_on_a_phone(serve, visit, demo):
    page = visit(serve(api_key="s3cret"))
    page.set_viewport_size({"width": 360, "height": 740})
    key = page.get_by_label("API key")
    expect(key).to_be_focused()
    page.keyboard.type("s3cre\n")
    expect(page.get_by_role("alert")).to_contain_text("did not accept")
    page.keyboard.type("t\n")
    check_panel(page, "lown", demo.generate(PROMPT, [make_scene("test", 0, SCENES[0]).draw()]))
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_stop_aborts_the_request(server, visit, gate):
    page = visit(server)
    ask(page)
    expect(page.locator("#lown .cost")).to_contain_text("Waiting")
    wait_until(lambda: server.metric("lown_live_requests") == 1)
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("#lown .cost")).to_have_text("Stopped.")
    wait_until(lambda: server.metric("lown_live_requests") == 0)
