"""HKOS."""
