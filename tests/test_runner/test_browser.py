"""The example graphs and the UI-format conversion, against ComfyUI's own front end. `make test-browser` runs these."""

import json
import os
import shutil
from pathlib import Path

import pytest

from comfyui_tacit.demo.files import LATENT_FILE, VAE_FILE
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


@pytest.fixture(scope="module")
def server(comfyui_dir, tmp_path_factory):
    base = tmp_path_factory.mktemp("browser")
    with running_server(comfyui_dir, base, "--cpu", front_end=True) as server:
        shutil.copy(LATENT_FILE, base / "input")
        shutil.copy(VAE_FILE, base / "models" / "vae")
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
    browser.open(template(server, "decode_latent"))
    browser.page.get_by_test_id("queue-button").click()
    browser.page.wait_for_function("document.querySelector('video')?.videoWidth > 0")
    assert "Tacit_00001_.mp4" in browser.page.evaluate("document.querySelector('video').src")
    screenshot("demo")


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
