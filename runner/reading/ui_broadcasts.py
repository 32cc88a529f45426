"""The links of the Use Everywhere pack, which the browser makes only as it queues a graph."""

from typing import Any

from ..catalog import types_match
from ..graph import GraphError, Problem

Saved = dict[str, Any]
BROADCAST_NODES = ("Anything Everywhere", "Anything Everywhere?", "Anything Everywhere3", "Prompts Everywhere")
# A file may leave out the inputs of widgets, and may not give a sender's type.
_ALWAYS_OPEN = {"INT", "FLOAT", "STRING", "BOOLEAN", "COMBO", "*"}


def _types_sent_by(node: Saved) -> list[Any]:
    if node.get("mode"):
        return []
    if node["type"] in BROADCAST_NODES:
        return [slot["type"] for slot in node.get("inputs") or [] if slot.get("link") is not None]
    if node["type"] == "Seed Everywhere" or (node.get("properties") or {}).get("ue_convert"):
        return [slot["type"] for slot in node.get("outputs") or []]
    return []


def _refusal(sender: Saved) -> GraphError:
    message = (
        "the file does not say which inputs it feeds. In ComfyUI, convert its links to real ones from its menu, or "
        "remove it, and save again."
    )
    return GraphError([Problem(str(sender["id"]), sender["type"], None, message)])


def with_broadcast_links(canvas: Saved) -> Saved:
    """A copy of the top graph or of a subgraph, in which the links that `extra.ue_links` lists are real."""
    senders = {str(node["id"]): node for node in canvas["nodes"] if _types_sent_by(node)}
    if not senders:
        return canvas
    inputs = {str(node["id"]): [dict(slot) for slot in node.get("inputs") or []] for node in canvas["nodes"]}
    links, unlisted = list(canvas.get("links") or []), dict(senders)
    for entry in (canvas.get("extra") or {}).get("ue_links") or []:
        sender, target, position = str(entry["controller"]), str(entry["downstream"]), entry["downstream_slot"]
        if sender not in senders:
            continue
        unlisted.pop(sender, None)
        slot = next(iter(inputs.get(target, [])[position : position + 1]), None)
        if slot is None or not types_match(slot["type"], entry["type"]):
            raise _refusal(senders[sender])
        if slot.get("link") is None:
            slot["link"] = f"broadcast {len(links)}"
            links.append([slot["link"], entry["upstream"], entry["upstream_slot"], target, position])
    open_slots = (slot for slots in inputs.values() for slot in slots if slot.get("link") is None)
    open_types = _ALWAYS_OPEN | {kind for slot in open_slots for kind in str(slot["type"]).split(",")}
    for node in unlisted.values():
        if any(str(kind) in open_types for kind in _types_sent_by(node)):
            raise _refusal(node)
    return canvas | {"links": links, "nodes": [node | {"inputs": inputs[str(node["id"])]} for node in canvas["nodes"]]}
