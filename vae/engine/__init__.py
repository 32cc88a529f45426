"""Follows a plan."""
