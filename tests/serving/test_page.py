"""The page at `/`. The tests in Chromium run under `make test-deploy`, and skip without it."""

import shutil

import httpx
import pytest

from tests.serving.fixtures import KEY, NAME, PATIENCE
from tests.serving.scripted import scripted_serving

BROWSER = {"accept": "text/html,*/*"}
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
MARKUP = '<img src=x onerror="document.title=1"><b>bold</b> &amp; </p><script>1</script>\né'


def test_a_stranger_gets_a_401_whose_body_tells_nothing_of_the_server(scripted):
    page = scripted.http.get("/")
    assert page.status_code == 200 and page.headers["content-type"].startswith("text/html")
    with httpx.Client(base_url=scripted.url, trust_env=False) as stranger:
        form = stranger.get("/", headers=BROWSER)
        others = [stranger.get("/"), stranger.get("/metrics", headers=BROWSER)]
    assert (form.status_code, form.text) == (401, page.text)
    assert NAME not in form.text and KEY not in form.text
    assert all(reply.json()["error"]["code"] == "invalid_api_key" for reply in others)
    for reply in (page, form):
        policy = reply.headers["content-security-policy"]
        assert policy.startswith("default-src 'none'") and "unsafe" not in policy


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not on PATH")
    playwright.expect.set_options(timeout=PATIENCE * 1000)
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path, args=OFFLINE)


@pytest.fixture(scope="module")
def expect(browser):
    return pytest.importorskip("playwright.sync_api").expect


@pytest.fixture(scope="module")
def server(browser, tmp_path_factory):
    flags = ["--served-model-name", NAME, "<i>alias</i>", "--max-model-len", "20000"]
    with scripted_serving(tmp_path_factory.mktemp("page"), *flags) as running:
        yield running


@pytest.fixture
def page(browser, server):
    """It must ask nothing of another address, raise nothing, and keep to its own policy."""
    page, faults = browser.new_page(), []
    page.on("pageerror", faults.append)
    page.on("request", lambda r: r.url.startswith(server.url) or faults.append(r.url))
    page.on("console", lambda m: "Content Security Policy" in m.text and faults.append(m.text))
    page.goto(server.url)
    yield page
    page.close()
    assert not faults


def enter(page, expect, field, text):
    """By the keyboard alone, so the focus must already be there."""
    expect(page.get_by_label(field, exact=True)).to_be_focused()
    page.keyboard.insert_text(text)
    page.keyboard.press("Enter")


def test_the_key_is_asked_for_checked_kept_for_the_tab_and_forgotten(page, expect):
    enter(page, expect, "API key", "wröng ключ")
    expect(page.get_by_role("alert")).to_have_text("The server refused that key.")
    enter(page, expect, "API key", KEY)
    expect(page.get_by_role("status")).to_have_text("Serving")
    assert not page.context.cookies() and KEY not in page.url
    page.reload()
    expect(page.get_by_role("option")).to_have_text([NAME, "<i>alias</i>"])
    page.get_by_role("button", name="Forget key").press("Enter")
    page.reload()
    expect(page.get_by_label("API key")).to_be_focused()


def test_a_conversation_stays_text_and_moves_the_charts(page, expect, server):
    server.say(f"<think><u>Hm</u></think>{MARKUP}", "Again.")
    enter(page, expect, "API key", KEY)
    expect(page.get_by_role("status")).to_have_text("Serving")
    page.get_by_label("Model").select_option("<i>alias</i>")
    enter(page, expect, "Message", "<h1>Hi</h1>")
    answers = page.locator("article.assistant")
    expect(answers.locator("footer")).to_contain_text("tokens")
    assert page.locator("article .text").all_text_contents() == ["<h1>Hi</h1>", MARKUP]
    assert answers.locator(".reasoning").text_content() == "<u>Hm</u>"
    assert page.locator("article :is(img, b, i, u, h1, script)").count() == 0
    with pytest.raises(Exception, match="TrustedHTML"):
        page.evaluate("document.body.innerHTML = '<b>'")

    enter(page, expect, "Message", "More")
    expect(answers.last.locator(".text")).to_have_text("Again.")
    assert "<h1>Hi</h1>" in server.prompts[1] and MARKUP in server.prompts[1]
    chart = page.locator("figure", has_text="Time to first token")
    expect(chart.locator("dd").first).to_contain_text("s")
    assert chart.locator(".trace").first.get_attribute("d").startswith("M")


def test_a_refusal_is_shown_and_left_out_of_the_conversation(page, expect, server):
    server.say("Short.")
    enter(page, expect, "API key", KEY)
    enter(page, expect, "Message", "long " * 4100)
    expect(page.locator("footer.fault")).to_contain_text("20000")
    enter(page, expect, "Message", "Brief")
    expect(page.locator(".text").last).to_have_text("Short.")
    assert "long" not in server.prompts[0]


def test_escape_stops_an_answer(page, expect):
    page.route("**/chat/completions", lambda route: None)  # which never answers
    enter(page, expect, "API key", KEY)
    enter(page, expect, "Message", "Hi")
    expect(page.get_by_role("button", name="Stop")).to_be_visible()
    page.keyboard.press("Escape")
    expect(page.locator(".assistant footer")).to_have_text("Stopped")


def test_the_charts_do_prometheuss_arithmetic_over_all_replicas(page, expect):
    def scrape(route):
        n = next(scrapes)
        lines = [
            *(
                f'vllm:time_to_first_token_seconds_bucket{{le="{top}",model_name="{NAME}"}} {count}'
                for top, count in [("0.1", 500), ("0.2", 500 + 10 * n), ("+Inf", 500 + 10 * n)]
            ),
            f'vllm:prefix_cache_queries_total{{model_name="{NAME}"}} {1000 + 40 * n}',
            f'vllm:prefix_cache_hits_total{{model_name="{NAME}"}} {10 * n}',
            f'vllm:kv_cache_usage_perc{{model_name="{NAME}"}} 0.42',
            'vllm:kv_cache_usage_perc{model_name="another"} 0.3',
        ]
        twins = [line.replace("{", '{ray_replica="b",').replace("0.42", "0.22") for line in lines]
        route.fulfill(body="\n".join(lines + twins))

    scrapes = iter(range(1000))
    page.route("**/metrics", scrape)
    enter(page, expect, "API key", KEY)
    shown = {"first token": ["150 ms", "195 ms"], "KV cache": ["32%"], "Prefix cache": ["25%"]}
    for title, values in shown.items():
        expect(page.locator("figure", has_text=title).locator("dd")).to_have_text(values)
