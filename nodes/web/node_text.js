// Shows what comfyui/node_text.py sends. The front end's own progress text has room for two lines.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

const NAME = "tacit_text";
const FONT = 11, CHARACTER = 0.61 * FONT, LINE = 14, MARGIN = 10;
const MOST_LINES = 40, TABLE_COLUMNS = 110, PROSE_COLUMNS = 30;

// Inside subgraphs, an id is a path such as "12:5".
const nodeAt = (id) =>
  String(id).split(":").reduce((node, part) => node?.subgraph?.getNodeById(part), { subgraph: app.rootGraph ?? app.graph });

// The user may have turned to another workflow, where that id is some other node's.
const mayBeMeant = (node) => node.type.startsWith("Tacit") || node.inputs?.some((input) => input.type === "VAE");

// The element has no size until the canvas draws it, so the wrapping is worked out here.
function heightOf(text, width) {
  const columns = Math.max(1, Math.floor((width - 2 * MARGIN) / CHARACTER));
  const row = new RegExp(`.{1,${columns}}(?: +|$)|.{${columns}}|^$`, "g");
  const lines = text.split("\n").flatMap((line) => line.match(row));
  return Math.min(lines.length, MOST_LINES) * LINE + 2 * MARGIN;
}

function addText(node) {
  const element = document.createElement("div");
  element.className = "tacit-text";
  element.style.cssText = `font: ${FONT}px/${LINE}px monospace; color: var(--input-text); white-space: pre-wrap;
    overflow-wrap: anywhere; overflow-y: auto; user-select: text`;
  const height = () => heightOf(element.textContent, node.size[0]);
  const options = { serialize: false, getValue: () => "", getMinHeight: height, getMaxHeight: height };
  const widget = node.addDOMWidget(NAME, NAME, element, options);
  widget.serialize = false; // The option keeps it out of the prompt, and this out of the saved workflow.
  return widget;
}

function show({ detail: { node: id, text, is_table: isTable } }) {
  const node = nodeAt(id);
  if (!node || !mayBeMeant(node)) return;
  const widget = node.widgets?.find(({ name }) => name === NAME) ?? addText(node);
  widget.element.textContent = text;
  const longest = Math.max(...text.split("\n").map((line) => line.length));
  const columns = Math.min(longest, isTable ? TABLE_COLUMNS : PROSE_COLUMNS);
  node.setSize([Math.max(node.size[0], Math.ceil(columns * CHARACTER) + 2 * MARGIN), node.size[1]]);
  node.setSize([node.size[0], Math.max(node.size[1], node.computeSize()[1])]);
  node.setDirtyCanvas(true, true);
}

app.registerExtension({ name: "Tacit.NodeText", setup: () => api.addEventListener("tacit.text", show) });
