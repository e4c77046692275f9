"""The page, in a real browser."""

import pytest


@pytest.fixture(scope="module")
def checked(browser, check):
    return check("faulty sensitive markup")


@pytest.fixture(scope="module")
def page(browser, checked):
    page = browser.new_page(viewport={"width": 1200, "height": 900})
    page.happenings = []
    for name in ("request", "dialog", "pageerror", "console"):
        page.on(name, lambda event: page.happenings.append(event))
    page.goto(checked.page.as_uri())
    return page


def test_it_leads_with_the_verdict_and_loads_nothing(page, checked):
    assert page.locator("h1").inner_text() == "FAIL The device would refuse this job."
    assert [request.url for request in page.happenings] == [checked.page.as_uri()]


def test_the_four_charts_are_drawn(page):
    graph = page.locator("details", has_text="Offset")
    if graph.get_attribute("open") is None:
        graph.locator("summary").click()
    for name in ("Memory curve", "Engine timeline", "Roofline", "Drift by layer"):
        marks = graph.get_by_role("img", name=name).locator("path, rect, circle")
        assert marks.first.bounding_box()["width"] > 10
    assert "in centre" in graph.locator("rect.culprit").text_content()


def test_names_and_source_stay_text(page, checked):
    assert page.locator("script, img").count() == 0
    assert "</pre><script>alert(2)</script>" in page.locator("article pre").first.inner_text()
    assert "<img src=x onerror=alert(1)>" in page.locator("main").text_content()
    assert "\x1b" not in checked.text


def test_it_fits_a_phone(page):
    page.set_viewport_size({"width": 375, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
