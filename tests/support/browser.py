"""ComfyUI's own front end in headless Chromium."""

import contextlib
import json
import os
import shutil

import pytest

_QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
# Lets a script draw a graph in a few lines.
_DRAWING = """
app.graph.clear();
const graph = app.graph;
const add = (type, pos = [0, 0], values = {}) => {
    const node = LiteGraph.createNode(type);
    node.pos = pos;
    graph.add(node);
    for (const [name, value] of Object.entries(values)) node.widgets.find(w => w.name === name).value = value;
    return node;
};
const link = (source, output, target, input) => {
    if (!source.connect(output, target, input)) throw new Error(`Cannot link ${source.type} to ${input}`);
};
const pack = (...nodes) => graph.convertToSubgraph(new Set(nodes)).node;
"""


class Browser:
    def __init__(self, page):
        self.page = page

    def draw(self, script):
        """What Save writes for the graph that `script` draws."""
        self.page.evaluate(f"async () => {{ {_DRAWING} {script} }}")
        return self.page.evaluate("async () => JSON.parse(JSON.stringify((await app.graphToPrompt()).workflow))")

    def open(self, workflow):
        self.page.evaluate("async workflow => { await app.loadGraphData(workflow) }", workflow)

    def open_in_one_tab(self, workflow):
        """For hundreds of graphs, which would each keep a tab and look for their models."""
        script = "async text => { await app.loadGraphData(JSON.parse(text), true, false, 'a', {skipAssetScans: true}) }"
        self.page.evaluate(script, json.dumps(workflow))

    def export(self):
        """What Export (API) writes."""
        return self.page.evaluate("async () => JSON.parse(JSON.stringify((await app.graphToPrompt()).output))")

    def run(self):
        self.page.get_by_test_id("queue-button").click()

    def close_dialog(self):
        self.page.keyboard.press("Escape")
        self.page.get_by_role("dialog").wait_for(state="hidden")
        self.page.wait_for_timeout(1000)  # The canvas ignores clicks for a moment.

    def text_on_a_node(self):
        """Waits for it, and fails if any of it is hidden."""
        text = self.page.locator(".tacit-text:visible")
        assert text.evaluate("element => element.scrollHeight <= element.clientHeight")
        return text.text_content()

    def type_into(self, widget, text):
        """Of the only node."""
        self.page.wait_for_timeout(500)  # Widgets get their places when they are drawn.
        middle = """name => {
            const [node] = app.graph.nodes, {y} = node.widgets.find(widget => widget.name === name);
            return app.canvasPosToClientPos([node.pos[0] + node.size[0] / 2, node.pos[1] + y + 10]);
        }"""
        self.page.mouse.click(*self.page.evaluate(middle, widget))
        self.page.locator(".graphdialog input").fill(text)
        self.page.keyboard.press("Enter")

    def missing_nodes(self):
        return self.page.evaluate("app.graph.nodes.map(n => n.type).filter(t => !LiteGraph.registered_node_types[t])")


@contextlib.contextmanager
def browser_at(url):
    from playwright.sync_api import sync_playwright

    chromium = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
    if not chromium:
        pytest.fail("No Chromium on PATH. Install it, or set CHROMIUM to its program.", pytrace=False)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=_QUIET).new_page()
        page.set_viewport_size({"width": 1400, "height": 800})
        page.set_default_timeout(120_000)
        # The front end also asks the internet for news and model sizes.
        page.route(lambda address: not address.startswith(url), lambda route: route.abort())
        settings = {"Comfy.TutorialCompleted": True, "Comfy.Minimap.Visible": False}
        page.request.post(f"{url}/settings", data=settings)
        page.goto(url)
        page.wait_for_function("window.app?.extensionManager?.workflow?.activeWorkflow")
        yield Browser(page)
