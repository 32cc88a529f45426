"""The example graphs and the UI-format conversion, against ComfyUI's own front end. `make test-browser` runs these."""

import json
import os
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from comfyui_tacit import NODE_DISPLAY_NAME_MAPPINGS
from comfyui_tacit.runner.graph import to_api
from comfyui_tacit.runner.reading.ui_graph import from_ui
from comfyui_tacit.runner.server import Client, ServerRunner

from support.browser import browser_at
from support.drawn_graphs import BUILT_IN, NEED_COMFYUI
from support.server import running_server
from support.workflows import EXAMPLES, without_browser_widgets

pytestmark = pytest.mark.browser
TEMPLATES = sorted(path.stem for path in EXAMPLES.glob("*.json"))
DRAWN = BUILT_IN | NEED_COMFYUI
ACCELERATED = """
const latent = add("LoadLatent", [80, 150], {latent: "tiny.latent"});
const vae = add("VAELoader", [80, 300], {vae_name: "demo_vae.safetensors"});
const faster = add("TacitAccelerateVAE", [400, 300], {algorithm: "winograd"});
const decode = add("VAEDecode", [750, 150]), shown = add("PreviewImage", [1050, 150]);
link(vae, 0, faster, "vae"); link(faster, 0, decode, "vae");
link(latent, 0, decode, "samples"); link(decode, 0, shown, "images");
"""


@pytest.fixture(scope="module")
def server(comfyui_dir, tmp_path_factory):
    base = tmp_path_factory.mktemp("browser")
    with running_server(comfyui_dir, base, "--cpu", front_end=True) as server:
        yield server


@pytest.fixture(scope="module")
def catalog(server):
    return ServerRunner(Client(server.url), None, None).catalog


# Playwright keeps an event loop running, beside which the catalog could not be fetched.
@pytest.fixture(scope="module")
def browser(server, catalog):
    with browser_at(server.url) as browser:
        yield browser


@pytest.fixture
def screenshot(browser, tmp_path):
    def take(name):
        browser.page.wait_for_timeout(1500)  # The canvas draws on a timer.
        browser.page.screenshot(path=Path(os.environ.get("SCREENSHOTS") or tmp_path, f"{name}.png"))

    return take


def template(server, name):
    return server.request(f"/api/workflow_templates/ComfyUI-Tacit/{name}.json")


def test_the_template_browser_is_offered_every_example(server):
    assert sorted(server.request("/workflow_templates")["ComfyUI-Tacit"]) == TEMPLATES


def test_the_demo_runs_from_the_run_button_and_shows_its_video(server, browser, screenshot):
    assert server.request("/models/vae") == []
    browser.open(template(server, "decode_latent"))
    browser.run()
    browser.page.wait_for_function("document.querySelector('video')?.videoWidth > 0")
    assert "Tacit_00001_.mp4" in browser.page.evaluate("document.querySelector('video').src")
    screenshot("demo")
    assert re.search(r"Wan 2\.1, .* route torch .*\n.* s, planned peak .* GiB", browser.text_on_a_node())


@pytest.mark.parametrize("inside", ["", "pack(decode);"], ids=["at the top", "in a subgraph"])
def test_a_stock_node_shows_what_ran_and_never_saves_it(server, browser, screenshot, inside):
    tiny = {"latent_tensor": torch.zeros(1, 16, 1, 2, 2 + bool(inside)), "latent_format_version_0": torch.empty(0)}
    save_file(tiny, server.base / "input" / "tiny.latent")
    browser.open(template(server, "decode_latent"))
    browser.draw(ACCELERATED + inside)
    before = browser.export()
    browser.run()
    if inside:
        browser.page.evaluate("app.canvas.setGraph(app.graph.nodes.find(node => node.subgraph).subgraph)")
    text = browser.page.locator(".tacit-text:visible", has_text="Tacit decoded").text_content(timeout=30_000)
    assert "inograd" in text.splitlines()[-1]
    screenshot(f"stock node{' in a subgraph' * bool(inside)}")
    browser.page.evaluate("app.canvas.setGraph(app.rootGraph)")
    assert "Tacit decoded" not in browser.page.evaluate("JSON.stringify(app.rootGraph.serialize())")
    assert browser.export() == before


def test_the_doctor_alone_shows_its_report(browser, screenshot):
    browser.draw('add("TacitDoctor", [200, 200])')
    browser.run()
    assert browser.text_on_a_node().endswith("Nothing is at fault.")
    screenshot("doctor alone")


@pytest.mark.parametrize("name", ["conv3d", "unaligned_matmul"])
def test_an_operations_template_takes_seconds_on_a_cpu(server, browser, screenshot, name):
    browser.open(template(server, name))
    browser.run()
    shown = "[...document.querySelectorAll('textarea')].some(area => area.value.includes('TFLOP/s'))"
    browser.page.wait_for_function(shown, timeout=20_000)
    screenshot(f"{name} after a run")


@pytest.mark.parametrize(
    ("node", "widget", "typed"),
    [
        ("TacitVAEDecode", "vram_budget", 0.32),
        ("TacitVAEEncode", "vram_budget", 0.04),
        ("TacitRandomTensor", "scale", 0.00625),
    ],
)
def test_a_typed_number_is_kept(browser, node, widget, typed):
    browser.draw(f'add("{node}", [300, 300])')
    browser.type_into(widget, str(typed))
    [exported] = browser.export().values()
    assert exported["inputs"][widget] == typed


@pytest.mark.parametrize(("words", "found"), [("fast vae", "Accelerate VAE"), ("zluda", "Safe GEMM (Model)")])
def test_a_search_finds_a_node_by_what_it_is_for(browser, screenshot, words, found):
    browser.draw("")
    browser.page.mouse.dblclick(700, 500)
    browser.page.get_by_role("dialog").get_by_role("combobox").fill(words, timeout=10_000)
    browser.page.get_by_role("dialog").get_by_text(found).first.wait_for(timeout=10_000)
    screenshot(f"search for {words}")
    browser.close_dialog()


def test_the_template_browser_shows_every_thumbnail(browser, screenshot):
    browser.page.get_by_role("button", name="Templates").first.click()
    browser.page.get_by_role("dialog").get_by_text("ComfyUI-Tacit").first.click()
    for name in TEMPLATES:
        browser.page.get_by_role("dialog").get_by_role("heading", name=name).scroll_into_view_if_needed()
        loaded = f"[...document.images].some(image => image.alt === '{name}' && image.naturalWidth === 400)"
        browser.page.wait_for_function(loaded, timeout=10_000)
    screenshot("templates")
    browser.close_dialog()


@pytest.mark.parametrize("node", NODE_DISPLAY_NAME_MAPPINGS)
def test_a_help_page_fits_the_side_panel(browser, screenshot, node):
    browser.draw(f'app.canvas.selectNode(add("{node}", [300, 200]))')
    toggle = browser.page.get_by_role("button", name="Toggle properties panel")
    toggle.click()
    browser.page.get_by_role("tab", name="Info").click()
    page = browser.page.locator(".markdown-content", has_text=NODE_DISPLAY_NAME_MAPPINGS[node])
    fits = page.evaluate("page => [page, ...page.querySelectorAll('*')].every(e => e.scrollWidth <= page.clientWidth)")
    screenshot(f"help for {node}")
    toggle.click()
    assert fits


@pytest.mark.parametrize("name", TEMPLATES)
def test_an_example_opens_whole_and_converts_as_the_browser_exports_it(server, browser, catalog, screenshot, name):
    browser.open(template(server, name))
    screenshot(name)
    assert browser.missing_nodes() == []
    assert to_api(from_ui(template(server, name), catalog)) == without_browser_widgets(browser.export())


@pytest.mark.parametrize("name", DRAWN)
def test_a_drawn_graph_converts_as_the_browser_exports_it(browser, catalog, screenshot, name):
    saved = browser.draw(DRAWN[name])
    browser.open(saved)
    exported = browser.export()
    screenshot(name)
    if name in BUILT_IN and (folder := os.environ.get("SAVE_GRAPHS")):  # Renews graphs/.
        graph = json.dumps({"saved": saved, "exported": exported})
        Path(folder, f"{name.replace(' ', '_')}.json").write_text(graph + "\n")
    assert to_api(from_ui(saved, catalog)) == without_browser_widgets(exported)
