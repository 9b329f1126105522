"""The kernel as a client of MCP servers. Only `session` and `transports` import the SDK."""
