"""What a workflow may not exceed. Each is far beyond any real graph."""

MAX_BYTES = 16 * 2**20
MAX_YAML_BYTES = 2**20
MAX_BRACKETS = 1_000_000
"""Each can open a list or an object, which takes far more memory than its text."""
MAX_NESTING = 64
MAX_NODES = 10_000
MAX_SUBGRAPH_NESTING = 16
MAX_HOPS = 256
"""Reroutes, bypassed nodes and subgraph borders along one link."""
MAX_PROBLEMS = 100
"""Checking stops once this many are found."""
SILENCE_SECONDS = 60
"""Of a server, before a run gives up on it."""

TOO_DEEP = f"it nests deeper than the limit of {MAX_NESTING} levels. Check that it is a workflow."
TOO_MANY_NODES = f"The workflow has more than the limit of {MAX_NODES:,} nodes. Split it up."


def too_large(limit: int) -> str:
    return f"it is larger than the limit of {limit // 2**20} MiB. Check that it is a workflow."
