"""What a workflow may not exceed. Each is far beyond any real graph."""

MAX_BYTES = 16 * 2**20
MAX_YAML_BYTES = 2**20
MAX_MARKS = 1_000_000
"""Opening brackets and commas. Each can start a value, which takes far more memory than its text."""
MAX_NESTING = 64
MAX_NODES = 10_000
MAX_SUBGRAPH_NESTING = 16
MAX_HOPS = 256
"""Reroutes, bypassed nodes and subgraph borders along one link."""
MAX_PROBLEMS = 100
"""Checking stops once this many are found."""
_MAX_MESSAGE = 1000
SILENCE_SECONDS = 60
"""Of a server, before a run gives up on it."""

TOO_DEEP = f"it nests deeper than the limit of {MAX_NESTING} levels. Check that it is a workflow."
TOO_MANY_NODES = f"The workflow has more than the limit of {MAX_NODES:,} nodes. Split it up."


def abridged(message: str) -> str:
    """A message may quote a name of any length. Its start says where the fault is, and its end gives the fix."""
    half = _MAX_MESSAGE // 2
    return message if len(message) <= _MAX_MESSAGE else f"{message[:half]} ... {message[-half:]}"


def too_large(limit: int) -> str:
    return f"it is larger than the limit of {limit // 2**20} MiB. Check that it is a workflow."
