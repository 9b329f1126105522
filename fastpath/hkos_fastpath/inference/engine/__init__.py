"""The embedded engine: a confined worker process that runs a model, and its client."""
