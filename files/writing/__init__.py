"""Turns frames into PNGs and videos, beside the decode that makes them."""
