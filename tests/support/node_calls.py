"""Calling nodes that return a report, as the host does."""

import torch


def outputs_of(node_class, **inputs):
    with torch.inference_mode():
        returned = getattr(node_class(), node_class.FUNCTION)(**inputs)
    assert len(returned["result"]) == len(node_class.RETURN_TYPES)
    assert returned["ui"] == {"text": [returned["result"][-1]]}
    return returned["result"]


def widget_defaults(node_class):
    declared = [item for group in ("required", "optional") for item in node_class.INPUT_TYPES().get(group, {}).items()]
    assert all(options["tooltip"] for _, (_, options) in declared)
    return {name: options["default"] for name, (_, options) in declared if "default" in options}
