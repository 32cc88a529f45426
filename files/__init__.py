"""The files that the pack reads and writes."""
