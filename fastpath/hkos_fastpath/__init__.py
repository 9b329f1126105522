"""The fast path: the gate, inference, the context cache and the tool runtime."""
