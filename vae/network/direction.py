"""The two ways through a VAE, and the words for each."""

from typing import NamedTuple


class Direction(NamedTuple):
    verb: str
    network: str
    doing: str
    given: str
    made: str


DECODE = Direction("decode", "decoder", "decoding", given="latent", made="pixels")
ENCODE = Direction("encode", "encoder", "encoding", given="clip", made="latents")
