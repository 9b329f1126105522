"""The one way in: doors decode a call, and the gate checks and serves it."""
