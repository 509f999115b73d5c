import numpy as np
import pytest
from playwright.sync_api import expect

from jsnorm import Suite


def test_point_cloud_route_returns_evaluated_points(api):
    actual = api.get("/point-clouds/solids/add_local/2/7.json").json()
    np.testing.assert_allclose(actual, Suite("solids").images("test", "add_local", 2)[7], atol=6e-4)
    assert 'href="/point-clouds"' in api.get("/data").text
    assert api.get("/point-clouds").text.count("<canvas") == 7 * 6
    assert api.get("/point-clouds/digits/clean/0/0.json").status_code == 404
    assert api.get("/point-clouds/solids/fog/1/0.json").status_code == 422


@pytest.mark.slow
def test_point_gallery_draws_and_rotates_clouds(open_page, service):
    page = open_page(service.url)
    page.goto("/point-clouds?dataset=solids")
    expect(page.locator("figcaption", has_text="points")).to_have_count(7 * 6)
    read_pixels = "() => [...document.querySelectorAll('canvas')].at(-1).toDataURL()"
    before = page.evaluate(read_pixels)
    page.locator("canvas").first.drag_to(page.locator("canvas").nth(1))
    page.wait_for_function(f"before => ({read_pixels})() !== before", arg=before)
    page.get_by_label("Test cloud").fill("3")
    page.get_by_role("button", name="Show").click()
    expect(page.locator("canvas[data-src$='/3.json']")).to_have_count(7 * 6)
