"""One incident in one file, which verifies by itself. docs/export.md describes the format."""

from hkos_userland.forensics.bundle.opening import Bundle, opened

__all__ = ["Bundle", "opened"]
