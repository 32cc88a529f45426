"""Tacit in other hosts: diffusers and Ray."""
