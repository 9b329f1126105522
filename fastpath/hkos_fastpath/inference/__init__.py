"""Scheduling requests, and the backends that answer them."""
