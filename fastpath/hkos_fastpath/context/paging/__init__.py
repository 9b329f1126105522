"""Which pages are in a context. It sees their names and sizes, and never their text."""
