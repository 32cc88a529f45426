"""Runs `tacit decode` or `tacit encode` over many inputs: here, or on Ray."""
