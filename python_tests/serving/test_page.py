"""The explorer page, Swagger UI and the training report, in Chromium."""

import contextlib
import json
import re
import shlex
import shutil
import subprocess

import pandas as pd
import pytest
import shop
from processes import run_command
from servers import TIMEOUT_SECONDS, serve_model

from dclmdb_ext import train

playwright = pytest.importorskip("playwright.sync_api", reason="Playwright is not installed")
expect = playwright.expect
expect.set_options(timeout=TIMEOUT_SECONDS * 250)


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("there is no chromium on the PATH")
    # DNS is disabled, so the browser can reach only the server.
    flags = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path, args=flags)


DESKTOP = {
    "viewport": {"width": 1280, "height": 900},
    "permissions": ["clipboard-read", "clipboard-write"],
}
PHONE = {"viewport": {"width": 390, "height": 844}, "has_touch": True, "is_mobile": True}


@contextlib.contextmanager
def open_page(browser, url, **settings):
    """Yields a page, then asserts that it logged no error and made no cross-origin request."""
    page, errors = browser.new_page(**settings or DESKTOP), []
    origin = re.match(r"\w+://[^/]*", url)[0]

    def record_message(message):
        if message.type == "error" and "Failed to load resource" not in message.text:
            errors.append(message.text)

    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", record_message)
    page.on("request", lambda x: x.url.startswith((origin, "data:")) or errors.append(x.url))
    page.goto(url)
    yield page
    page.close()
    assert not errors


def expect_list(page, recommendations):
    assert len(recommendations)
    expect(page.locator("#list .name")).to_have_text(recommendations["title"].tolist())


def enter_search(page, kind, text):
    page.locator(f"#find-{kind}").fill(text)
    page.locator(f"#find-{kind}").press("Enter")
    expect(page.locator(f"#find-{kind}")).to_have_value("")


def assert_no_horizontal_overflow(page):
    assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]


@pytest.fixture(scope="module")
def basket_deployment(tmp_path_factory):
    """A server with baskets, typed columns, a long history and an item that is only disliked."""
    orders = shop.generate_orders().assign(event="purchase", order_id=lambda x: x.index // 1500 + 1)
    extra = {"user": "big", "item": [f"x{index}" for index in range(620)], "event": "purchase"}
    extra = pd.DataFrame(extra).assign(time=1, order_id=1)
    extra.loc[0, ["item", "event"]] = "i87", "dislike"
    catalogue = shop.generate_catalogue().assign(price=lambda x: x.index / 2)
    model = shop.fit_model("itemknn", pd.concat([orders, extra]), catalogue)
    model.save(directory := tmp_path_factory.mktemp("baskets"))
    with serve_model(directory) as server:
        yield model, server, directory


def test_explanation_panel_shows_summary_and_dial_contribution(browser, server, model):
    with open_page(browser, server.url) as page:
        expect_list(page, model.recommend_for([], 12))
        expect(page.locator("#dial")).to_be_disabled()
        enter_search(page, "user", "u12")
        expect_list(page, default_list := model.recommend("u12", 12))
        expect(page.locator("#reason")).to_have_text(
            model.explain("u12", default_list.item[0]).summary
        )
        expect(page.locator("#reason")).to_contain_text("Because they liked")
        assert "typical" not in page.inner_text("#parts").lower()

        page.locator("#dial").press("End")
        expect_list(page, rare := model.recommend("u12", 12, dial=model.model.dial.gamma + 2))
        page.locator(
            f"#list [name={rare.item[~rare.item.isin(default_list.item)].iloc[0]}]"
        ).click()
        expect(page.locator("#parts li", has_text="The dial")).to_contain_text("+")
        page.get_by_text("Reset").click()
        expect_list(page, default_list)


def test_html_in_titles_and_ids_is_escaped(browser, server, model, markup):
    with open_page(browser, server.url) as page:
        enter_search(page, "item", "onerror HAMMER")
        expect(page.locator("#clicks .name")).to_have_text(f"hammer {markup}")
        page.get_by_label("A known user").fill("<img")
        page.locator("#user-matches").get_by_text(markup).click()
        expect_list(page, expected := model.recommend_for(["i1"], 12, user=markup))
        assert page.locator("img").count() == 0 and page.title() == "Explore the model"
        if shutil.which("curl"):  # the user id contains single and double quotes
            command = shlex.split(page.inner_text("#request").replace("\\\n", ""))
            assert command[:2] == ["curl", f"{server.url}/recommend"]
            output = subprocess.check_output([*command, "-s", "--noproxy", "*"])
            assert json.loads(output)["items"] == expected.item.tolist()


def test_controls_generate_displayed_request(browser, basket_deployment):
    model, server, _ = basket_deployment

    def expect_shown_request(expected):
        expect_list(page, expected)
        shown = eval(page.inner_text("#request"), {"model": model})
        assert shown.item.tolist() == expected.item.tolist()

    with open_page(browser, server.url) as page:
        page.get_by_role("button", name="Python").click()
        enter_search(page, "user", "u12")
        for item in ("i5", "i6"):
            enter_search(page, "item", item)
        page.get_by_label("Move up").nth(1).click()
        expect(page.locator("#request")).to_contain_text('["i6","i5"]')
        page.get_by_label("Event of").first.select_option("dislike")
        page.get_by_label("Column").select_option("price")
        page.get_by_label("Operator").select_option("gte")
        page.get_by_label("Value", exact=True).fill("2")
        page.get_by_role("button", name="Filter").click()
        page.get_by_label("Column").select_option("category")
        page.get_by_label("Value", exact=True).fill("books")
        page.get_by_label("Factor").fill("30")
        page.get_by_role("button", name="Boost by").click()
        page.get_by_label("Column").select_option("brand")
        page.get_by_label("Quota").fill("5")
        page.get_by_role("button", name="Limit each value").click()
        page.locator("#diversity").fill("0.5")
        page.locator("#max-repeats").fill("1")
        page.locator("#max-repeats").press("Tab")
        events = [{"item": "i6", "event": "dislike"}, "i5"]
        options = {"where": {"price": {"gte": 2}}, "max_per": {"brand": 5}, "diversity": 0.5}
        options["boost"] = [{"where": {"category": "books"}, "factor": 30}]
        personal = {"user": "u12", "max_repeats": 1}
        expect_shown_request(first := model.recommend_for(events, 12, **personal, **options))

        for name, index in ("deny", 0), ("pin", 4):
            page.locator(f"#list [name={first.item[index]}]").click()
            page.locator(f"#{name}").click()
            options[name] = [first.item[index]]
            expect_shown_request(model.recommend_for(events, 12, **personal, **options))
        page.get_by_role("button", name="Next").click()
        expect_shown_request(model.recommend_for(events, 12, offset=12, **personal, **options))
        page.get_by_role("button", name="Similar").click()
        expect_shown_request(model.similar_items("i5", 12, **options))
        page.get_by_role("button", name="Bought together").click()
        expect_shown_request(
            expected := model.recommend_complements(events, 12, **personal, **options)
        )
        page.get_by_role("button", name="Copy").click()
        expect(page.locator("#copy")).to_have_text("Copied")
        assert page.evaluate("navigator.clipboard.readText()") == page.inner_text("#request")

        page.reload()
        expect_list(page, expected)
        expect(page.locator("#clicks .name")).to_have_count(2)
        page.go_back()
        expect_list(page, model.similar_items("i5", 12, **options))


def test_page_supports_keyboard_search_item_labels_and_history_pagination(
    browser, basket_deployment
):
    model, server, _ = basket_deployment
    with open_page(browser, server.url) as page:
        for item, label in ("i86", "new"), ("i87", "no likes"):
            page.locator("#find-item").fill(item)
            expect(page.locator("#item-matches .number")).to_have_text([label])
        # Enter is pressed before the response arrives, while the previous matches are still shown.
        page.evaluate("""() => {
            const field = document.getElementById("find-item");
            field.value = "i31";
            field.dispatchEvent(new Event("input"));
            field.dispatchEvent(new KeyboardEvent("keydown", { key: "Enter" }));
        }""")
        expect_list(page, expected := model.recommend_for(["i31"], 12))

        page.locator("#list button").first.focus()
        page.keyboard.press("ArrowDown")
        expect(page.locator("#subject")).to_contain_text(f"({expected.item[1]})")
        expect(page.locator("#list button").nth(1)).to_be_focused()
        page.locator("#clicks").get_by_label("Remove").press("Enter")
        expect(page.locator("#find-item")).to_be_focused()

        page.locator("#find-user").fill("u23")
        expect(page.locator("#user-matches .name").nth(1)).to_have_text("u230")
        for key in ("ArrowDown", "Enter"):
            page.keyboard.press(key)
        expect(page.locator("#user")).to_have_text("u230")
        enter_search(page, "user", "big")
        page.get_by_text("Show more").click()
        expect(page.locator("#history li")).to_have_count(619)


def test_failed_panels_clear_and_can_be_retried(browser, server, model):
    with open_page(browser, server.url) as page:
        enter_search(page, "user", "u12")
        expect_list(page, model.recommend("u12", 12))
        expect(page.locator("#history li").first).to_be_visible()
        page.route(re.compile("explore/(list|history)"), lambda route: route.abort())
        enter_search(page, "user", "u13")
        for panel in ("list", "history"):
            expect(page.locator(f"#{panel}-error")).to_contain_text("did not answer")
        expect(page.locator("#list li, #history li, #parts li")).to_have_count(0)
        page.unroute_all()
        for panel in ("list", "history"):
            page.locator(f"#{panel}-error button").click()
        expect_list(page, model.recommend("u13", 12))
        history_size = len(model.positives().query("user == 'u13'"))
        expect(page.locator("#history li")).to_have_count(history_size)


def test_mobile_tap_opens_explanation(browser, server, model):
    with open_page(browser, server.url, **PHONE) as page:
        page.locator("#find-user").fill("u12")
        page.locator("#user-matches").get_by_text("u12", exact=True).tap()
        expect_list(page, model.recommend("u12", 12))
        page.locator("#list button").nth(1).tap()
        expect(page.locator("#reason")).to_contain_text("Because")
        expect(page.locator("#reason")).to_be_in_viewport(ratio=1)
        page.get_by_role("button", name="Close").tap()
        expect(page.locator("#reason")).to_be_hidden()
        page.get_by_text("Request options").tap()
        assert_no_horizontal_overflow(page)


def test_page_refreshes_after_model_reload(browser, basket_deployment, model):
    old_model, server, directory = basket_deployment
    with open_page(browser, server.url) as page:
        enter_search(page, "user", "u12")
        expect_list(page, old_model.recommend("u12", 12))
        new_model = shop.fit_model(
            "softmax", shop.generate_orders(), shop.generate_catalogue(), dial=0.7
        )
        try:
            new_model.save(directory)
            expect(page.locator("#about")).to_have_text(
                f"softmax, with 240 users and 88 items; version {new_model.version}"
            )
            expect(page.locator("#dial-value")).to_have_text("0.7")
            expect_list(page, new_model.recommend("u12", 12))
            assert "price" not in page.inner_text("#column")
        finally:
            old_model.save(directory, overwrite=True)
            expect(page.locator("#about")).to_contain_text("itemknn")


def test_page_prompts_for_token_after_rotation(browser, authenticated_server, token, model):
    def enter_token(text):
        page.get_by_label("needs its token").fill(text)
        page.get_by_text("Open", exact=True).click()

    with open_page(browser, authenticated_server.url) as page:
        enter_token("another")
        expect(page.locator("#login-error")).to_be_visible()
        enter_token(token)
        enter_search(page, "user", "u12")
        page.reload()
        expect_list(page, model.recommend("u12", 12))
        assert token not in page.url + page.inner_text("#request")
        page.evaluate("sessionStorage.setItem('token', 'one that the server has replaced')")
        expect(page.locator("#login-error")).to_contain_text("Enter its current one")
        expect(page.locator("#list")).to_be_hidden()
        enter_token(token)
        expect_list(page, model.recommend("u12", 12))


def test_openapi_examples_execute_unmodified(basket_deployment):
    http, count = basket_deployment[1].http, 0
    for path, operations in http.get("/openapi.json").json()["paths"].items():
        for method, operation in operations.items():
            parameters = operation.get("parameters", ())
            query = {x["name"]: x["example"] for x in parameters if "example" in x}
            body = operation.get("requestBody", {}).get("content", {}).get("application/json")
            response = http.request(method, path, params=query, json=body and body["example"])
            assert response.is_success, (path, response.text)
            count += 1
    assert count >= 10


def test_swagger_ui_shows_real_ids_only_with_token(browser, authenticated_server, token):
    assert not re.search(r'"[ui]\d+"', authenticated_server.http.get("/openapi.json").text)
    with open_page(browser, f"{authenticated_server.url}/docs") as page:
        page.get_by_role("button", name="Authorize", exact=True).click()
        page.locator(".modal-ux input").fill(token)
        with page.expect_response("**/openapi.json"):
            page.locator(".modal-ux button.authorize").click()
        page.locator(".modal-ux .btn-done").click()
        page.locator(".opblock-post", has_text="/explain").click()
        page.get_by_role("button", name="Try it out").click()
        expect(page.locator(".opblock-post textarea")).to_contain_text('"u0"')
        page.get_by_role("button", name="Execute").click()
        expect(page.locator(".live-responses-table tbody .response-col_status")).to_have_text("200")


def test_report_is_readable_on_mobile_in_dark_mode(browser, tmp_path):
    shop.generate_orders().to_csv(tmp_path / "log.csv", index=False)
    flags = "--data", tmp_path / "log.csv", "--dim", 8, "--epochs", 2, "--out", tmp_path / "run"
    assert run_command(train, *flags) == 0
    url = (tmp_path / "run" / "report.html").as_uri()
    with open_page(browser, url, color_scheme="dark", **PHONE) as page:
        assert_no_horizontal_overflow(page)
        expect(page.locator("dd", has_text="discounted cumulative gain")).to_be_visible()
        expect(page.locator("body")).to_have_css("background-color", "rgb(21, 24, 26)")
        expect(page.locator("svg text").first).to_have_css("fill", "rgb(231, 233, 234)")
        get_heights = "xs => xs.map(x => x.getBoundingClientRect().height)"
        assert min(page.locator("svg text").evaluate_all(get_heights)) >= 11
        assert max(page.locator(".figures td").evaluate_all(get_heights)) < 70
        for chart in page.locator("svg").all():
            assert chart.locator("path[style*='stroke: #1f77b4'][clip-path]").count()
