"""The status page in Chromium, or with TEST_BROWSER=firefox in Debian's firefox-esr."""

import os
import re
import shlex
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.dealer import Dealer, eventually, free_port
from tests.support.programs import need
from tests.support.status import GROUPS, layout, on

PHONE = {"width": 360, "height": 740}
CHAT = "/v1/chat/completions"
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        if os.environ.get("TEST_BROWSER") == "firefox":
            # This channel drives a stock Firefox. Use Playwright 1.58 for Firefox 153, which does
            # not know the setMediaFeaturesOverride command that 1.66 sends.
            firefox = need("firefox-esr")
            yield playwright.firefox.launch(channel="moz-firefox", executable_path=firefox)
        else:
            yield playwright.chromium.launch(executable_path=need("chromium"))


@pytest.fixture(scope="module")
def dealer(tmp_path_factory):
    """One proxy for all these tests, which keeps its port when it is restarted."""
    listen = {"DEALER_LISTEN": f"127.0.0.1:{free_port()}"}
    with Dealer(tmp_path_factory.mktemp("proxy"), listen) as dealer:
        yield dealer.start(layout(dealer))


@pytest.fixture
def page(browser, dealer):
    errors, urls = [], []
    with browser.new_context() as context:
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda m: "Content Security" in m.text and errors.append(m.text))
        page.on("request", lambda request: urls.append(request.url))
        yield page
    dealer.reload(layout(dealer))
    dealer.post("/api/holds/release", {})
    dealer.post("/api/unload", {"all": True, "force": True})
    assert not errors
    assert all(url.startswith(dealer.url) and "sesame" not in url for url in urls)


@pytest.fixture
def visit(page, dealer):
    """Gives the proxy the usual models and `more`, and opens the page."""

    def visit(more=None, **top):
        dealer.reload(config := layout(dealer, more, **top))
        page.goto(f"{dealer.url}/ui/")
        return config

    return visit


@pytest.fixture
def background(dealer):
    """Starts a call that may wait for a long time, and returns its future."""
    with ThreadPoolExecutor() as pool:
        yield pool.submit
        dealer.post("/api/unload", {"all": True, "force": True})


def row(page, model):
    return page.locator(f'#models tr[data-key="{model}"]')


def state(page, model):
    return row(page, model).locator(".word")


def press(page, name):
    page.get_by_role("button", name=re.compile(rf"^{re.escape(name)}( \(|$)")).click()


def press_again(page, name):
    page.wait_for_timeout(800)  # any sooner would be a double click
    press(page, name)


def newest_request(page, model):
    return page.locator("#requests tr", has=page.locator("td.name", has_text=model)).first


def test_a_real_server_shows_its_prefill_speed_and_errors(
    page, dealer, visit, background, llama_server, models
):
    weights = str(models / "smol-q8.gguf")
    flags = ["-t", "1", "-c", "4096", "-np", "1", "-b", "32", "-lv", "4"]
    cmd = shlex.join([str(llama_server), "-m", weights, *flags])
    visit({"smol": {"groups": ["cpu"], "cmd": cmd}}, groups={"cpu": {"cards": ["CPU0"]}, **GROUPS})
    press(page, "Load smol")
    expect(state(page, "smol")).to_have_text("loaded")
    expect(page.locator(".card .owner")).to_have_text("smol")
    bar = page.locator('.bar[title^="smol from"]')
    expect(bar).to_have_attribute("title", re.compile("loaded in"))
    page.get_by_label("Length of the timeline").select_option("86400")
    expect(row(page, "smol").locator('[data-label="GPU layers"]')).to_have_text("0 / 31")

    body = {"model": "smol", "prompt": "One two three four", "n_predict": 5, "ignore_eos": True}
    timings = [dealer.post("/completion", body).json()["timings"] for _ in range(2)][-1]
    reuse = timings["cache_n"] / (timings["cache_n"] + timings["prompt_n"])
    newest = newest_request(page, "smol")
    expect(newest.locator('[data-label="Cached"]')).to_have_text(f"{reuse:.0%}")
    expect(newest.locator('[data-label="Out"]')).to_have_text("5")
    speed = float(newest.locator('[data-label="Tok/s"]').inner_text())
    assert speed == pytest.approx(timings["predicted_per_second"], abs=0.51)
    hint = page.locator("#requests th", has_text="Tok/s").get_attribute("title")
    assert "Older builds" in hint

    def ask(words, system="Be brief."):
        messages = [
            {"role": "system", "content": system},
            {"role": "user", "content": "word " * words},
        ]
        return dealer.post(CHAT, {"model": "smol", "messages": messages, "max_tokens": 1})

    for time in ("10:00", "10:01"):
        ask(150, f"It is {time}.")
    miss = re.compile("the system prompt differs")
    expect(newest.locator("abbr")).to_have_attribute("title", miss)
    newest.get_by_role("button").click()
    expect(page.get_by_role("dialog")).to_contain_text(miss)
    press(page, "Close")

    assert ask(5000).status == 400
    expect(page.locator("#requests")).to_contain_text(re.compile(r"has 5\d+ tokens.* holds 4096"))
    long = background(ask, 4000)
    expect(page.locator("#flight")).to_contain_text(re.compile(r"prefill[\d,]+ of 4,0\d\d tokens"))
    page.locator("#flight").get_by_text("Cancel").click()
    press(page, "End it")
    assert long.result().status == 499
    page.get_by_label("Whose log").select_option(label="smol")
    expect(page.locator("#log")).to_contain_text("model loaded")
    expect(bar).to_have_count(1)  # also after rounds that did not redraw it


def test_a_load_says_what_it_evicts_and_works_by_keyboard(page, dealer, visit):
    more = {"all": on(dealer, "all", "--x-load 2"), "pin": on(dealer, "spare", pinned=True)}
    visit(more, timeouts={"turn": 0.1})
    reply = dealer.chat("solo", stream=True, stall_after=1)
    expect(row(page, "all").locator(".notice")).to_have_text("evicts solo")
    expect(row(page, "pair").locator(".notice")).to_be_empty()
    button, dialog = row(page, "all").get_by_role("button"), page.get_by_role("dialog")

    button.press("Enter")
    expect(dialog).to_contain_text("solo (after 1 reply in progress")
    page.keyboard.press("Escape")
    expect(button).to_be_focused()
    assert dealer.states()["all"] == "unloaded"
    page.keyboard.press("Enter")
    expect(dialog.get_by_role("button", name="Cancel")).to_be_focused()
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.locator("#waits")).to_contain_text(re.compile("all.*solo (has|is finishing)"))
    reply.close()
    expect(state(page, "all")).to_have_text("loaded")
    assert dealer.loaded() == {"all"}

    expect(button).to_be_focused()
    page.keyboard.press("Enter")
    expect(state(page, "all")).to_have_text("unloaded")
    page.wait_for_timeout(800)
    page.keyboard.press("Enter")
    expect(row(page, "all").get_by_role("progressbar")).to_be_visible()
    dealer.chat("pin")
    expect(row(page, "all").locator(".notice")).to_have_text("blocked by pin")
    expect(button).to_be_disabled()


def test_a_load_asks_again_if_it_would_evict_more_by_then(page, dealer, visit):
    visit()
    dealer.chat("solo")
    press(page, "Load all")
    expect(page.get_by_role("dialog")).to_contain_text("solo")
    dealer.chat("pair")
    press(page, "Evict and load")
    expect(page.get_by_role("dialog")).to_contain_text(re.compile("meanwhile.*pair", re.S))
    assert dealer.loaded() == {"solo", "pair"}
    press(page, "Evict and load")
    expect(state(page, "all")).to_have_text("loaded")


def test_among_many_models_a_double_click_loads_one_and_a_failure_is_seen(page, dealer, visit):
    many = {f"m{n}": on(dealer, "solo") for n in range(60)}
    visit(many | {"m42": on(dealer, "spare", "--x-fail 'error: bad tensor'")})
    button = row(page, "m30").get_by_role("button")
    button.hover()
    place = button.bounding_box()
    # The second click comes the moment the button has changed, or late in a double click.
    button.evaluate("""async (button) => {
        const began = performance.now();
        button.click();
        while (button.textContent == "Load" && performance.now() - began < 500)
            await new Promise((resolve) => setTimeout(resolve, 10));
        button.click();
    }""")
    expect(state(page, "m30")).to_have_text("loaded")
    assert dealer.loaded() == {"m30"} and button.bounding_box()["y"] == place["y"]

    press(page, "Load m42")
    cause = page.locator("#models .cause")
    expect(cause).to_contain_text("bad tensor")
    expect(cause).to_be_in_viewport()
    page.mouse.move(0, 0)
    expect(page.locator("#models td.name").nth(1)).to_have_text("m42")
    expect(cause).to_be_in_viewport()

    page.keyboard.press("/")
    page.keyboard.type("ROCM2 unloaded")
    expect(page.locator("#models td.name")).to_have_text(["pair", "all"])


def test_a_failure_is_forgotten_once_the_model_has_loaded(page, dealer, visit, tmp_path):
    (damage := tmp_path / "damage").touch()
    visit({"frail": on(dealer, "solo", f"--x-fail 'error: truncated' --x-fail-if {damage}")})
    eventually(lambda: re.search(rb"again in ([2-9]|\d\d)", dealer.chat("frail").data))
    expect(page.locator("#models .cause")).to_contain_text("truncated")
    damage.unlink()
    press(page, "Load frail")
    expect(state(page, "frail")).to_have_text("loaded")

    dealer.chat("frail", crash_after=0)
    expect(state(page, "frail")).to_have_text("failed")
    press_again(page, "Load frail")
    expect(state(page, "frail")).to_have_text("loaded")
    press_again(page, "Unload frail")
    expect(state(page, "frail")).to_have_text("unloaded")
    dealer.chat("frail")
    os.kill(dealer.events("start", "frail")[-1]["pid"], signal.SIGKILL)
    expect(state(page, "frail")).to_have_text("failed")


def test_every_wait_names_whom_it_is_for_and_force_ends_them(page, dealer, visit, background):
    visit(timeouts={"turn": 0.1})
    reply = dealer.chat("solo", stream=True, stall_after=1)
    background(dealer.chat, "all", headers={"X-Dealer-Priority": "high"})
    expect(state(page, "solo")).to_have_text("unloading")
    background(dealer.chat, "pair")
    expect(page.locator('#waits [data-key="all"]')).to_contain_text("solo is finishing 1 reply")
    expect(page.locator('#waits [data-key="pair"] span').last).to_contain_text("all")
    flight = page.locator("#flight tbody tr")
    expect(flight).to_contain_text(["solo", "highwaiting for cards", "pair"])

    flight.first.locator(".id button").click()
    expect(page.locator("#request")).to_contain_text(re.compile(r"Phaseoutput\d token"))
    press(page, "Close")
    press(page, "Unload solo")
    page.get_by_label("Force").check()
    press(page, "Unload")
    assert b"the operator ended this reply" in reply.data
    expect(page.locator("#flight")).to_contain_text("Nothing is waiting or running")


def test_cards_are_held_and_released(page, dealer, visit):
    visit()
    reply = dealer.chat("solo", stream=True, stall_after=1)
    press(page, "Hold cards")
    for card in ("ROCm2", "ROCm3"):
        page.get_by_role("checkbox", name=card).uncheck()
    page.get_by_label("How long").select_option(label="For 1 hour")
    press(page, "Hold")
    holds = page.locator("#holds")
    expect(holds).to_contain_text(re.compile(r"ROCm0, ROCm1 until .*\d.*solo is finishing"))
    reply.close()
    expect(row(page, "solo").locator(".notice")).to_contain_text("blocked by (hold")
    assert (dealer.chat("solo").status, dealer.chat("pair").status) == (503, 200)
    holds.get_by_role("button").click()
    press(page, "Release")
    expect(holds).to_be_hidden()
    assert dealer.chat("solo").status == 200


def test_a_request_shows_its_phases_its_cause_and_its_capture(page, dealer, visit):
    visit({"echo": on(dealer, "solo", aliases=["e"])}, capture="1MiB")
    for time in ("10:00", "10:01<img src=x>"):
        messages = [{"role": "system", "content": f"It is {time}"}]
        body = {"model": "e", "messages": messages, "seed": 2**63 - 1, "x": {"prefill": 0.2}}
        dealer.post(CHAT, body)
    latest = dealer.get("/api/history").json()["requests"][-1]
    press(page, f"Request {latest['id']}")
    dialog = page.get_by_role("dialog")
    expect(dialog.locator("#request-phases dt")).to_have_text(list(latest["seconds"]))
    expect(dialog.locator("mark")).to_have_text(["0", "1<img src=x>"])
    dialog.get_by_text("Body as forwarded").click()
    expect(dialog.locator("pre:visible")).to_contain_text('"model": "echo"')
    expect(dialog.locator("pre:visible")).to_contain_text(f'"seed": {2**63 - 1}')
    press(page, "Close")

    dealer.chat("echo", stream=True, error_after=1).read()
    dealer.chat("ehco")
    causes = page.locator("#requests .cause")
    expect(causes).to_contain_text(["unknown model 'ehco'", "in mid-stream"])
    expect(newest_request(page, "echo").locator(".result")).to_have_text("backend error")


def test_long_names_can_be_told_apart(page, dealer, visit):
    stem = "unsloth/Qwen3-Coder-30B-A3B-Instruct-1M-GGUF-UD-"
    groups = {"Q4_K_XL": "solo", "Q5_K_XL": "spare", "Q6_K_XL": "pair"}
    visit({stem + ending: on(dealer, group) for ending, group in groups.items()})
    for ending in groups:
        dealer.chat(stem + ending)
        shown = page.locator(".owner span", has_text=ending).first
        expect(shown).to_be_in_viewport(ratio=1)
        box, room = shown.bounding_box(), page.locator(".owners").first.bounding_box()
        assert box["x"] + box["width"] <= room["x"] + room["width"] + 1
    expect(row(page, "all").locator(".notice")).to_have_text("evicts 3 models")
    page.get_by_label("Length of the timeline").select_option("300")
    expect(page.locator(".axis span")).to_have_text(["5 min ago", "2.5 min ago", "now"])


def test_recent_requests_can_be_read_in_half_a_screen(page, dealer, visit):
    page.set_viewport_size({"width": 900, "height": 900})
    visit({"qwen3-coder-30b": on(dealer, "solo")})
    timings = {"cache_n": 70_000, "prompt_n": 9, "predicted_n": 99, "predicted_ms": 9, "draft_n": 9}
    dealer.chat("qwen3-coder-30b", headers={"User-Agent": "client " * 9}, timings=timings)
    dealer.chat("qwen3-coder-30b", status=500, error={})
    expect(page.locator("#requests .result").nth(1)).to_have_text("500 backend error")
    name = newest_request(page, "qwen3").locator(".name bdi")
    assert name.evaluate("name => name.getClientRects().length") <= 2  # lines
    assert page.locator("#request-list").evaluate("box => box.scrollWidth == box.clientWidth")


def test_a_page_left_open_overnight_gives_the_day_of_a_request(page, dealer, visit):
    visit()
    dealer.chat("solo")
    ended = newest_request(page, "solo").locator(".time")
    expect(ended).to_have_text(re.compile(r"^\d\d:"))
    page.wait_for_timeout(1100)  # until the page has nothing new to show
    page.clock.set_fixed_time(datetime.now() + timedelta(days=1))
    expect(ended).to_have_text(re.compile("^[A-Z]"), timeout=10_000)


def test_speeds_name_their_groups_and_plot_a_speed_by_the_clock(page, dealer, visit):
    for group in ("solo", "pair"):
        visit({"moved": on(dealer, group)})
        dealer.chat("moved", timings={"prompt_n": 9, "predicted_n": 21})
    page.reload()
    expect(page.locator('#speeds [data-label="Group"]')).to_have_text(["pair", "solo"])
    page.get_by_label("What to plot").select_option(label="Clocked tok/s")
    expect(page.locator("#speeds circle")).to_have_count(2)


def test_a_history_that_does_not_answer_holds_up_nothing_else(page, dealer, visit):
    unanswered = []
    page.route("**/api/speeds*", lambda route: unanswered.append(route))
    page.add_init_script("AbortSignal.timeout = () => undefined")
    visit()
    expect(page.locator("#connection")).to_have_text("Live")
    dealer.chat("solo")
    expect(state(page, "solo")).to_have_text("loaded")
    unanswered[0].abort()
    expect(page.locator("#speed-panel")).to_contain_text("does not answer")


def test_a_busy_day_s_timeline_has_few_bars_and_keeps_its_crashes(page, visit):
    now = datetime.now().timestamp()
    spans = [
        {"launch": n, "model": "solo", "cards": ["ROCm0"], "stop_reason": "conflict"}
        | {"started": now - 80 * n - 80, "stopped": now - 80 * n - 1}
        for n in range(1000)
    ]
    for span in spans[500:505]:
        span["stop_reason"] = "crash"
    history = {"latest": 1, "requests": [], "spans": spans}
    page.route("**/api/history*", lambda route: route.fulfill(json=history))
    visit()
    expect(page.locator(".bar.broken")).to_have_count(5)
    assert 200 < page.locator(".bar").count() < 310


def test_a_reply_still_counts_after_its_model_is_renamed(page, dealer, visit):
    visit({"old": on(dealer, "solo")})
    reply = dealer.chat("old", stream=True, stall_after=1)
    dealer.reload(layout(dealer, {"new": on(dealer, "solo")}))
    expect(row(page, "new")).to_be_visible()
    expect(page.locator("#summary")).to_contain_text("1 replying")
    reply.close()


def test_a_remote_server_that_is_down_says_so(page, dealer, visit):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        visit({"far": {"url": f"http://127.0.0.1:{closed.getsockname()[1]}"}})
        expect(row(page, "far")).to_contain_text("cannot be reached")
        assert "cannot be reached" in dealer.run("status", "--url", dealer.url).stdout


def test_keys(page, dealer, visit):
    def enter(key):
        page.get_by_label("A key from").fill(key)
        page.keyboard.press("Enter")

    visit(api_keys=["sesame-ö", {"key": "sesame-guest", "role": "use"}])
    expect(page.locator("#connection")).to_have_text("Key needed")
    enter("sesame")
    expect(page.get_by_text("refused that key")).to_be_visible()
    enter("sesame-guest")
    expect(page.locator("#key-problem")).to_contain_text("may only list models")
    enter("sesame-ö ")
    press(page, "Load solo")
    expect(state(page, "solo")).to_have_text("loaded")
    page.reload()
    expect(state(page, "solo")).to_have_text("loaded")
    assert page.evaluate("localStorage.length") == 0

    dealer.reload(layout(dealer, api_keys=["sesame-2"]))
    expect(page.locator("main")).to_be_hidden()
    page.get_by_label("Remember").check()
    enter("sesame-2")
    expect(page.locator("main")).to_be_visible()
    second = page.context.new_page()
    second.goto(page.url)
    expect(second.locator("main")).to_be_visible()
    page.bring_to_front()
    press(page, "Forget key")
    for tab in (second, page):
        tab.bring_to_front()
        expect(tab.locator("#sign-in")).to_be_visible()
        assert tab.evaluate("localStorage.length + sessionStorage.length") == 0

    dealer.reload(layout(dealer))
    expect(page.locator("#sign-in")).to_be_hidden()


def test_names_and_log_lines_stay_text_and_fit_a_phone(page, dealer, visit):
    name = '"><img src=x onerror=alert(1)>&amp;#?' + "w" * 80
    line = "error <script>alert(2)</script><img src=y>" + "w" * 200
    page.set_viewport_size(PHONE)
    broken = on(dealer, "spare", f"--x-fail '{line}'")
    visit({name: on(dealer, "solo", name="<img src=z>"), "__proto__": broken})
    page.get_by_role("button", name=f"Load {name}").click()
    dealer.chat(name, tokens=20)
    dealer.chat("__proto__")
    reply = dealer.chat(name, True, {"User-Agent": "<img src=u>" + "w" * 80}, stall_after=1)
    expect(page.locator(".card .owner").first).to_have_text(name)
    expect(page.locator("#requests")).to_contain_text(name)
    expect(page.locator("#flight")).to_contain_text("<img src=u>")
    expect(page.locator("#models .cause")).to_contain_text(line)
    page.get_by_label("Whose log").select_option(label="__proto__")
    expect(page.locator("#log")).to_contain_text(line)
    too_wide = """[...document.querySelectorAll("html, .panel, dialog")]
        .filter((box) => box.scrollWidth > box.clientWidth).map((box) => box.outerHTML)"""
    for button in (row(page, "all").get_by_role("button"), page.locator("#flight .id button")):
        button.click()
        expect(page.get_by_role("dialog")).to_contain_text(name)
        expect(page.locator(":is(main, dialog) :is(img, script)")).to_have_count(0)
        assert page.evaluate(too_wide) == []
        page.keyboard.press("Escape")
    reply.close()


def test_the_past_outlasts_a_restart_and_a_trial_shows_beside_it(page, dealer, visit):
    def ask(milliseconds):
        for depth in (0, 5000):
            timings = {"cache_n": depth, "prompt_n": 9, "predicted_n": 21}
            dealer.chat("qwen", timings=timings | {"predicted_ms": milliseconds})

    config = visit({"qwen": on(dealer, "solo", "-ub 512")})
    ask(1000)
    dealer.write_config(config | {"modles": 1})
    expect(page.locator("#config-problem")).to_contain_text("modles")
    dealer.stop()
    expect(page.get_by_text("The proxy does not answer")).to_be_visible()
    dealer.start(config)
    dealer.run("try", "-c", dealer.config_path, "qwen", "--", "-ub", "1024", check=True)
    expect(row(page, "qwen")).to_contain_text("trial-ub 1024 until")
    expect(page.locator(".banner:visible")).to_have_count(0)
    ask(500)
    expect(page.locator("#requests td.name", has_text=re.compile("^qwen$"))).to_have_count(4)
    expect(page.locator('.bar[title^="qwen from"]')).to_have_count(2)
    expect(page.locator("#log")).not_to_contain_text("modles")

    page.reload()
    expect(page.get_by_label("Whose speed")).to_have_value("qwen")
    expect(page.locator('#speeds [data-label="Tok/s"]')).to_have_text(["40.0", "20.0"])
    expect(page.locator("#speeds .cause")).to_have_text("-ub 512 → 1024")
    heights = page.locator("#speeds circle").evaluate_all("c => c.map(c => c.getAttribute('cy'))")
    assert heights == ["50%", "50%", "0%", "0%"]
    expect(page.locator("#speeds svg")).to_contain_text("0+4k+")
