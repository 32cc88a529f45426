"""The switch, and the graph in a video, in ComfyUI's own front end. `make test-browser` runs these."""

import shutil

import pytest

from comfyui_tacit.demo.files import VAE_FILE

from support.browser import browser_at
from support.media import moving_colours, write_pictures
from support.models import demo_latent_crop, save_latent
from support.server import running_server

pytestmark = pytest.mark.browser
TITLE = "=\"a\" 'b'\n\\ 動画"
ROUND_TRIP = """
const picture = add("LoadImage", [0, 0], {image: "a.png"});
const vae = add("VAELoader", [0, 0], {vae_name: "demo_vae.safetensors"});
const encode = add("VAEEncode"), decode = add("VAEDecode"), save = add("SaveImage");
link(picture, 0, encode, "pixels"); link(vae, 0, encode, "vae");
link(encode, 0, decode, "samples"); link(vae, 0, decode, "vae"); link(decode, 0, save, "images");
pack(encode, decode);
"""
TO_VIDEO = """
const latent = add("LoadLatent", [0, 0], {latent: "a.latent"});
const vae = add("VAELoader", [0, 0], {vae_name: "demo_vae.safetensors"});
const video = add("TacitDecodeToVideo", [400, 0], {format: %r, crf: -1, filename_prefix: "dropped"});
video.title = %r;
link(latent, 0, video, "samples"); link(vae, 0, video, "vae");
"""
DROP = """async name => {
    const dataTransfer = new DataTransfer(), blob = await (await fetch(`view?filename=${name}`)).blob();
    dataTransfer.items.add(new File([blob], name, {type: blob.type}));
    app.canvas.canvas.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true, cancelable: true}));
}"""


@pytest.fixture(scope="module")
def server(comfyui_dir, tmp_path_factory):
    base = tmp_path_factory.mktemp("browser")
    write_pictures(base / "input", ["a.png"], moving_colours(1))
    save_latent(demo_latent_crop(2, 2, 3), base / "input" / "a.latent")
    (base / "models" / "vae").mkdir(parents=True)
    shutil.copy(VAE_FILE, base / "models" / "vae")
    with running_server(comfyui_dir, base, "--cpu", front_end=True) as server:
        yield server


@pytest.fixture(scope="module")
def browser(server):
    with browser_at(server.url) as browser:
        yield browser


def run(server, browser):
    """What the run logs, and what it saves."""
    before = len(server.log)
    with browser.page.expect_response(lambda r: r.request.method == "POST" and r.url.endswith("/prompt")) as queued:
        browser.page.get_by_test_id("queue-button").click()
    [history] = server.wait_for(f"/history/{queued.value.json()['prompt_id']}").values()
    assert history["status"]["status_str"] == "success", server.log
    return server.log[before:], [file["filename"] for node in history["outputs"].values() for file in node["images"]]


def click_the_switch(page):
    page.evaluate("app.extensionManager.command.execute('Comfy.ShowSettingsDialog')")
    dialog = page.get_by_role("dialog")
    dialog.get_by_text("Tacit", exact=True).click()
    with page.expect_response("**/settings/Tacit.Accelerate"):
        dialog.get_by_role("switch").click()
    page.keyboard.press("Escape")
    dialog.wait_for(state="hidden")


def test_the_setting_moves_an_unedited_subgraph_to_the_engine_and_back(server, browser):
    assert browser.draw(ROUND_TRIP)["definitions"]["subgraphs"]
    assert "[Tacit]" not in run(server, browser)[0]
    click_the_switch(browser.page)
    log, _ = run(server, browser)
    assert ("[Tacit] Encoding" in log, "[Tacit] Decoding" in log) == (True, True)
    click_the_switch(browser.page)
    log, _ = run(server, browser)
    assert ("back to stock" in log, "[Tacit] Encoding" in log, "[Tacit] Decoding" in log) == (True, False, False)


@pytest.mark.parametrize("container", ["mp4", "webm", "mov"])
def test_a_video_dropped_on_the_canvas_restores_its_graph(server, browser, container):
    browser.draw(TO_VIDEO % (container, TITLE))
    exported, (_, [name]) = browser.export(), run(server, browser)
    browser.draw("")
    browser.page.evaluate(DROP, name)
    browser.page.wait_for_function("app.graph.nodes.length")
    assert browser.export() == exported
    assert browser.page.evaluate("app.graph.nodes.find(n => n.pos[0] === 400).title") == TITLE
