"""Keeps agents' caches of memory right."""
