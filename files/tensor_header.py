"""What a safetensors header may not exceed. Parsed, a value takes far more memory than its text."""

MAX_HEADER_BYTES = 32 * 2**20
_MAX_MARKS, _MAX_TENSORS = 1_000_000, 20_000
# Each can start a value, in the header or in the JSON that its metadata holds as text. The last may spell the others.
_MARKS = (b"[", b"{", b",", b"\\u00")
_QUOTES_PER_TENSOR = 10


def limit_passed_by(header: bytes) -> str | None:
    if len(header) > MAX_HEADER_BYTES:
        return f"{MAX_HEADER_BYTES // 2**20} MiB"
    if sum(map(header.count, _MARKS)) > _MAX_MARKS:
        return f"{_MAX_MARKS:,} opening brackets and commas"
    # Quotes within a text are escaped, so the graph in a latent counts as one entry.
    if header.count(b'"') - header.count(b'\\"') > _QUOTES_PER_TENSOR * _MAX_TENSORS:
        return f"{_MAX_TENSORS:,} tensors, counting metadata"
    return None
