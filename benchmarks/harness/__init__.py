"""Timing, tables, charts, and the rivals that every suite measures against."""
