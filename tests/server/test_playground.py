"""The playground, in headless Chromium."""

import base64
import io
import json
import re
import shutil
from contextlib import closing, contextmanager

import numpy as np
import pytest
from PIL import ExifTags, Image

import lown
from lown.demo import EXAMPLE_QUESTIONS, LIST_PROMPT, LIST_SCHEMA, PROMPT
from lown.demo.scenes import make_scene
from lown.engine.budget import Budget
from lown.server.playground import SCENES
from lown.vision.images import read_image
from support.helpers import answer, demo_request, scene
from support.servers import CHAT, PATIENCE, data_uri, png, wait_until
from support.vocabulary import respelled

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=1000 * PATIENCE)

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser"])), None)
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium on PATH")

HAND_OVER = """([kind, encoded, text]) => {
  const bytes = Uint8Array.from(atob(encoded), (letter) => letter.charCodeAt(0));
  const data = new DataTransfer();
  data.items.add(new File([bytes], "picture.png", { type: "image/png" }));
  if (text) data.setData("text/plain", text);
  const event = kind === "drop"
    ? new DragEvent(kind, { dataTransfer: data, cancelable: true })
    : new ClipboardEvent(kind, { clipboardData: data, cancelable: true });
  return document.dispatchEvent(event);
}"""
PHONE = {"width": 360, "height": 640}
FIRST_SCENE = make_scene("test", 0, SCENES[0]).draw()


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
        page.get_by_label("Slow down").evaluate("box => { box.checked = false }")
        return page

    yield open_page
    page.close()
    assert faults == []


def ask(page):
    page.get_by_role("button", name="Ask").click()


def compare(page):
    page.get_by_label("Compare with the baseline").check()
    ask(page)


def choose_file(page, content, name="picture.png", kind="image/png"):
    file = {"name": name, "mimeType": kind, "buffer": content}
    page.get_by_label("Choose a file").set_input_files(file)


def saved(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def models_view(model, content):
    """The first tile that the model gets of a file."""
    with closing(lown.Engine(model)) as engine:
        return engine.plan(lown.Request(PROMPT, [content])).visuals[0].read_tiles()[0]


def upload(page, image):
    choose_file(page, png(image))
    wait_for_picture(page, image)


def hand_over(page, kind, image, text=""):
    """Drop or paste a picture. Returns whether the browser would go on to paste the text."""
    return page.evaluate(HAND_OVER, [kind, base64.b64encode(png(image)).decode(), text])


def wait_for_picture(page, image):
    expect(page.locator("#picture")).to_have_attribute("src", data_uri(png(image)))


def questions_sent(page):
    """A list that will hold the body of each chat request."""
    bodies = []
    page.on("request", lambda sent: sent.url.endswith(CHAT) and bodies.append(sent.post_data_json))
    return bodies


def check_is_clear(page):
    for part in page.locator(".answer, .cost, .steps, .notes, .spoken, #verdict").all():
        expect(part).to_be_empty()
    expect(page.get_by_role("button", name="Stop")).to_be_disabled()


def check_panel(page, panel, result):
    cost = f"{result.cost.full_forwards} FULL + {result.cost.text_forwards} TEXT-ONLY"
    expect(page.locator(f"#{panel} .cost")).to_contain_text(cost)
    assert page.locator(f"#{panel} .answer").text_content() == result.text


def test_a_scene_beside_the_baseline(server, visit, demo):
    picture = make_scene("test", 0, SCENES[1]).draw()
    result = demo.generate(PROMPT, [picture])
    page = visit(server)
    page.get_by_role("button", name="Scene:").nth(1).click()
    compare(page)
    baseline = demo.generate(PROMPT, [picture], policy="baseline")
    check_panel(page, "lown", result)
    check_panel(page, "baseline", baseline)

    full = {place for step in result.trace if step.route == "full" for place in step.positions}
    words = [demo.tokenizer.decode([token]) for token in result.tokens]
    marked = [text.strip() for text in page.locator("#lown .answer mark").all_text_contents()]
    assert marked == [word for place, word in enumerate(words) if place in full]
    assert 0 < len(marked) < len(words)
    expect(page.locator("header")).to_contain_text("written at a step that read the image")

    # A screen reader is told the answer and its marks.
    spoken = page.locator("#lown").get_by_role("status").filter(has_text=result.text)
    spoken_marks = spoken.text_content().partition("the steps that read the image: ")[2]
    assert re.findall(r"\w+", spoken_marks) == re.findall(r"\w+", " ".join(marked))
    expect(page.locator("#baseline .spoken")).to_contain_text("Every word")

    ratio = baseline.cost.executed_flops / result.cost.executed_flops
    expect(page.locator("#verdict")).to_contain_text(f"baseline took {ratio:.1f} times")
    assert ("are the same" in page.locator("#verdict").text_content()) == (
        result.text == baseline.text
    )


def test_the_demo_offers_its_questions_and_another_model_does_not(server, serve, visit, demo_copy):
    page = visit(server)
    sent = questions_sent(page)
    expect(page.get_by_label("Examples").locator("option")).to_contain_text(EXAMPLE_QUESTIONS)
    expect(page.get_by_text("knows only these")).to_be_visible()
    page.get_by_label("Examples").select_option(EXAMPLE_QUESTIONS[1])
    ask(page)
    expect(page.locator("#lown .cost")).to_contain_text("FULL")
    assert sent[0]["messages"][0]["content"][1]["text"] == EXAMPLE_QUESTIONS[1]
    assert "json_schema" not in sent[0]
    other = serve(lown.load(demo_copy, "cpu")).http.get("/examples").json()
    assert (other["questions"], other["with_schema"]["schema"]) == ([], LIST_SCHEMA)


def test_an_answer_follows_the_schema_field(serve, visit, any_text_model):
    pytest.importorskip("outlines_core")
    page = visit(serve(any_text_model))
    page.get_by_text("Answer in JSON").click()
    schema = page.get_by_label("JSON schema")
    schema.fill('{"type": "integer", "minimum": 3}')
    ask(page)
    expect(page.get_by_role("alert")).to_contain_text("minimum")
    schema.fill('{"properties": {"2": {"const": "é"}, "1": {"const": 1}}, "required": ["2", "1"]}')
    ask(page)
    expect(page.locator("#lown .cost")).to_contain_text("forwards")
    answered = json.loads(page.locator("#lown .answer").text_content())
    assert list(answered.items()) == [("2", "é"), ("1", 1)]


def test_the_example_schema_comes_and_goes_with_its_question(server, visit):
    page = visit(server)
    expect(page.get_by_label("Examples")).to_be_visible()
    page.get_by_text("Answer in JSON").click()
    page.get_by_role("button", name="Fill in an example").click()
    expect(page.get_by_label("Question")).to_have_value(LIST_PROMPT)
    assert json.loads(page.get_by_label("JSON schema").input_value()) == LIST_SCHEMA
    expect(page.get_by_text("a schema is set")).to_be_visible()
    page.get_by_label("Examples").select_option(PROMPT)
    expect(page.get_by_label("JSON schema")).to_have_value("")
    expect(page.get_by_text("a schema is set")).to_be_hidden()


def test_the_words_that_differ(server, visit):
    page = visit(server)
    differences = "async (texts) => (await import('./static/verdict.js')).differences(...texts)"
    for ours, theirs, pairs in [
        ("a red square.", "a red  square.", []),
        ("a red square.", "a dark blue square", [["red", "dark blue"], [".", ""]]),
        ("b c", "a b c d", [["", "a"], ["", "d"]]),
        ("", "a b", [["", "a b"]]),
        ("红色的圆", "蓝色的圆", [["红色", "蓝色"]]),
    ]:
        assert page.evaluate(differences, [ours, theirs]) == pairs


def test_a_new_picture_clears_the_answers(serve, visit, demo):
    page = visit(serve(defaults={"steps": 4}))
    changes = [
        lambda: upload(page, scene(0)),
        lambda: (hand_over(page, "drop", scene(1)), wait_for_picture(page, scene(1))),
        lambda: page.get_by_role("button", name="Remove").click(),
    ]
    for change, picture in zip(changes, [FIRST_SCENE, scene(0), scene(1)], strict=True):
        compare(page)
        expect(page.locator("#verdict")).to_contain_text("FLOPs")
        check_panel(page, "lown", demo.generate(PROMPT, [picture], steps=4))
        change()
        check_is_clear(page)


def test_stop_or_a_new_picture_aborts_the_requests(serve, visit, gate):
    server = serve()
    page = visit(server)
    compare(page)
    expect(page.locator("#lown .cost")).to_contain_text("Waiting")
    wait_until(lambda: server.metric("lown_live_requests") == 2)
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".cost")).to_have_text(["Stopped."] * 2)
    wait_until(lambda: server.metric("lown_live_requests") == 0)

    ask(page)
    wait_until(lambda: server.metric("lown_live_requests") == 2)
    hand_over(page, "paste", scene(0))
    wait_until(lambda: server.metric("lown_live_requests") == 0)
    check_is_clear(page)


def test_a_new_picture_ends_an_answer_that_is_being_drawn_slowly(server, visit):
    page = visit(server)
    page.clock.install()
    page.get_by_label("Slow down").check()
    page.clock.pause_at(page.evaluate("Date.now()") / 1000 + 60)
    ask(page)
    while not page.locator("#lown .tick").count():
        page.clock.run_for(10)
    page.get_by_role("button", name="Scene:").nth(2).click()
    page.clock.run_for(10_000)
    check_is_clear(page)


def test_ask_waits_for_a_file_that_is_still_being_read(server, visit, demo):
    page = visit(server)
    sent, held = questions_sent(page), []
    page.route("**/preview", lambda route: held.append(route))

    def ask_during_the_reading(content):
        choose_file(page, content)
        ask(page)
        wait_until(lambda: page.evaluate("true") and held)
        expect(page.locator("#reading")).to_contain_text("picture.png")
        held.pop().continue_()

    # It must not answer about the old picture instead.
    ask_during_the_reading(b"not a picture")
    expect(page.locator("#lown .cost")).to_have_text("No answer.")
    assert sent == []
    ask_during_the_reading(png(scene(0)))
    check_panel(page, "lown", answer(demo, demo_request(0)))


def test_the_picture_is_shown_as_the_model_gets_it(server, visit, demo):
    sideways = Image.Exif()
    sideways[ExifTags.Base.Orientation] = 6
    wide = scene(0).crop((0, 0, 128, 64))
    files = {
        "clear.png": saved(Image.new("RGBA", (8, 8)), "PNG"),
        "turned.webp": saved(wide, "WEBP", exif=sideways),
        "scan.tiff": saved(scene(1), "TIFF"),
    }
    page = visit(server)
    page.emulate_media(color_scheme="dark")
    sent = questions_sent(page)
    for name, content in files.items():
        choose_file(page, content, name, f"image/{name.partition('.')[2]}")
        wait_for_picture(page, models_view(demo, content))
    assert np.asarray(read_image(files["clear.png"])).min() == 255
    assert read_image(files["turned.webp"]).size == (64, 128)

    # The model gets the file itself, and not the smaller preview.
    large = png(scene(0).resize((1000, 500)))
    choose_file(page, large)
    wait_for_picture(page, models_view(demo, large))
    ask(page)
    expect(page.locator("#lown .cost")).to_contain_text("FLOPs")
    assert sent[0]["messages"][0]["content"][0]["image_url"]["url"] == data_uri(large)


def test_with_no_picture_no_word_is_marked(server, visit, demo):
    page = visit(server)
    page.get_by_role("button", name="Remove").click()
    ask(page)
    result = demo.generate(PROMPT)
    expect(page.locator("#lown .cost")).to_contain_text(f"{len(result.trace)} forwards")
    expect(page.locator("#lown .answer")).to_have_text(result.text)
    expect(page.locator("#lown .notes")).to_contain_text("There is no picture")
    assert page.locator("#lown .full").count() == 0


@pytest.mark.parametrize(
    ("speed_ups", "shared", "title"),
    [
        ({"cache": "prefix", "prune": "redvtp:0.25"}, {"temperature": 1.0, "steps": 8}, "lown"),
        ({"fast": True}, {"steps": 8}, "lown"),
        ({}, {"policy": "baseline", "steps": 6}, "This server"),
    ],
)
def test_each_panel_names_its_settings(serve, visit, demo, speed_ups, shared, title):
    page = visit(serve(defaults=speed_ups | shared))
    sent = questions_sent(page)
    compare(page)
    expect(page.locator("#verdict")).to_contain_text("FLOPs")
    (seed,) = {body.get("seed") for body in sent}
    assert (seed is not None) == ("temperature" in shared)
    if seed is not None:
        shared = shared | {"seed": seed}
    panels = {"lown": {"policy": "lown", **speed_ups, **shared}}
    panels["baseline"] = shared | {"policy": "baseline"}
    for panel, options in panels.items():
        check_panel(page, panel, result := demo.generate(PROMPT, [FIRST_SCENE], **options))
        gigaflops = f"{result.cost.executed_flops / 1e9:.2f} GFLOPs"
        expect(page.locator(f"#{panel} .cost")).to_contain_text(gigaflops)
        named = page.locator(f"#{panel} .settings").text_content().split(", ")
        assert set(named) == {
            f"{name}={value}".lower().removesuffix(".0") for name, value in options.items()
        }
    expect(page.locator("#lown h2")).to_have_text(title)


@pytest.mark.parametrize("size", [{"width": 1200, "height": 800}, PHONE], ids=["desktop", "phone"])
def test_a_double_click_on_the_end_of_ask_gives_one_answer(server, visit, demo, size):
    page = visit(server)
    page.set_viewport_size(size)
    wait_for_picture(page, FIRST_SCENE)
    sent = questions_sent(page)
    button = page.get_by_role("button", name="Ask")
    width = button.bounding_box()["width"]
    button.dblclick(position={"x": width - 5, "y": 10}, delay=30)
    check_panel(page, "lown", demo.generate(PROMPT, [FIRST_SCENE]))
    assert len(sent) == 1 and button.bounding_box()["width"] == width


def test_pasted_text_leaves_the_picture_alone(server, visit):
    page = visit(server)
    wait_for_picture(page, FIRST_SCENE)
    assert hand_over(page, "paste", scene(0), "a cell of a spreadsheet")
    assert page.locator("#reading").text_content() == ""
    wait_for_picture(page, FIRST_SCENE)
    # A file manager puts the file's name beside the file.
    assert not hand_over(page, "paste", scene(1), "/home/me/picture.png")
    wait_for_picture(page, scene(1))
    # A browser puts its address there.
    assert not hand_over(page, "paste", scene(2), "https://example.com/photos/7?size=large")
    wait_for_picture(page, scene(2))


def test_a_bad_file_is_named_at_once_and_the_picture_and_its_answer_stay(serve, visit, demo):
    page = visit(serve(max_request_bytes=10**6))
    ask(page)
    check_panel(page, "lown", result := demo.generate(PROMPT, [FIRST_SCENE]))
    kinds = {"txt": "text/plain", "svg": "image/svg+xml", "png": "image/png"}
    for name, content, problem in [
        ("notes.txt", b"some notes", "not an image"),
        ("empty.png", b"", "it is empty"),
        ("cut.png", png(scene(0))[:-200], "cannot be read as an image; it may be cut"),
        ("drawing.svg", b"<svg/>", "it is an SVG drawing. Save it as a PNG"),
        ("large.png", bytes(746_929), "it is larger than the 0.747 MB that this server takes"),
    ]:
        choose_file(page, content, name, kinds[name[-3:]])
        expect(page.get_by_role("alert")).to_contain_text(f"“{name}” cannot be used: {problem}")
        wait_for_picture(page, FIRST_SCENE)
        assert page.locator("#lown .answer").text_content() == result.text
    upload(page, scene(0))
    expect(page.get_by_role("alert")).to_be_hidden()


def test_a_phone_shows_the_costs_and_a_warning(server, visit):
    page = visit(server)
    page.set_viewport_size(PHONE)
    page.get_by_label("Question").fill("What is in <image>?")
    compare(page)
    expect(page.locator("#verdict")).to_contain_text("FLOPs")
    for part in ("#stop", "#verdict", "#lown .cost"):
        expect(page.locator(part)).to_be_in_viewport(ratio=1)
    expect(page.locator("#lown .notes")).to_contain_text("Warning: <image> in a prompt")
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]


def test_markup_in_an_answer_stays_text(serve, visit, demo_copy):
    script = "<script>window.ran=true</script><b>bold</b>"
    model = respelled(demo_copy, {"corner": script})
    page = visit(serve(model))
    page.get_by_label("Slow down").check()
    upload(page, scene(0))
    expect(page.locator("#scenes")).to_be_hidden()
    ask(page)
    expected = answer(model, demo_request(0))
    assert script in expected.text
    # While it fills in, and once it has ended.
    expect(page.locator("#lown .answer")).to_contain_text(script)
    page.get_by_label("Slow down").uncheck()
    check_panel(page, "lown", expected)
    assert page.locator("main script, main b").count() == 0
    assert page.evaluate("window.ran") is None


def test_the_key_by_keyboard_after_a_file_was_chosen(serve, visit, demo):
    page = visit(serve(api_key="s3cret"))
    choose_file(page, png(scene(0)))
    expect(page.get_by_role("alert")).to_contain_text("Enter the API key")
    expect(page.get_by_label("API key")).to_be_focused()
    page.keyboard.type("s3cre\n")
    expect(page.get_by_role("alert")).to_contain_text("did not accept")
    page.keyboard.type("t\n")
    check_panel(page, "lown", answer(demo, demo_request(0)))


def test_a_file_chosen_before_the_key_is_read_once_the_key_is_typed(serve, visit):
    page = visit(serve(api_key="s3cret"))
    choose_file(page, png(scene(0)))
    expect(page.locator("#reading")).to_contain_text("will be read")
    page.get_by_label("API key").fill("s3cret")
    wait_for_picture(page, scene(0))
    expect(page.get_by_role("alert")).to_be_hidden()


def test_a_file_is_kept_while_the_server_is_full_or_down(serve, visit, demo):
    server = serve(budget=Budget(batch_size=1), max_waiting=0)
    page = visit(server)

    @contextmanager
    def down():
        page.route("**/v1/**", lambda route: route.abort())
        yield
        page.unroute("**/v1/**")

    outages = {"^the server's queue": server.service.places(1), "^The server cannot": down()}
    for index, (problem, outage) in enumerate(outages.items()):
        with outage:
            choose_file(page, png(scene(index)))
            expect(page.get_by_role("alert")).to_contain_text(re.compile(problem))
        ask(page)
        check_panel(page, "lown", answer(demo, demo_request(index)))


def test_stop_does_not_wait_for_a_file(server, visit):
    page = visit(server)
    sent, held = questions_sent(page), []
    page.route("**/preview", lambda route: held.append(route))
    choose_file(page, png(scene(0)))
    with page.expect_response("**/v1/playground"):
        ask(page)
    wait_until(lambda: page.evaluate("true") and held)
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("#lown .cost")).to_have_text("Stopped.")
    held.pop().continue_()
    wait_for_picture(page, scene(0))
    assert sent == []


def test_compare_after_back_and_with_room_for_one_request(serve, visit):
    server = serve(budget=Budget(batch_size=1), max_waiting=0, defaults={"steps": 8})
    page = visit(server)
    expect(page.locator("#baseline")).to_be_hidden()
    page.get_by_label("Compare with the baseline").check()
    page.goto(f"{server.url}/health")
    page.go_back()
    expect(page.get_by_label("Compare with the baseline")).to_be_checked()
    expect(page.locator("#baseline")).to_be_visible()
    ask(page)
    expect(page.locator("#verdict")).to_contain_text("FLOPs")
    expect(page.get_by_role("alert")).to_be_hidden()


def test_a_question_of_spaces_is_not_sent(server, visit):
    page = visit(server)
    sent = questions_sent(page)
    page.get_by_label("Question").fill(" \n ")
    ask(page)
    expect(page.get_by_role("alert")).to_have_text("Type a question first.")
    check_is_clear(page)
    assert sent == []


@pytest.mark.parametrize(("max_tokens", "finish_reason"), [(96, "stop"), (20, "length")])
def test_a_response_grows_and_a_cut_answer_says_so(serve, visit, demo, max_tokens, finish_reason):
    options = {"gen_length": 8, "max_tokens": max_tokens}
    result = demo.generate(PROMPT, [FIRST_SCENE], **options)
    assert len(result.tokens) > 8 and result.finish_reason == finish_reason
    page = visit(serve(defaults=options))
    ask(page)
    check_panel(page, "lown", result)
    assert page.locator("#lown .answer > span").count() == len(result.tokens)
    is_marked = "The answer is cut" in page.locator("#lown .notes").text_content()
    assert is_marked == (finish_reason == "length")


def test_a_pdf_shows_its_first_page_and_sends_them_all(server, visit, demo):
    pytest.importorskip("pypdfium2")
    document = saved(scene(0), "PDF", save_all=True, append_images=[scene(1)])
    page = visit(server)
    choose_file(page, document, "scan.pdf", "application/pdf")
    wait_for_picture(page, models_view(demo, document))
    expect(page.locator("#pages")).to_contain_text("Page 1 of 2")
    ask(page)
    check_panel(page, "lown", demo.generate(PROMPT, [document]))
    upload(page, scene(0))
    expect(page.locator("#pages")).to_be_hidden()
