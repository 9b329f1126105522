"""The local embedding model, which runs in a confined worker of its own."""
