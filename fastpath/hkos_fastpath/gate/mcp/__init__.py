"""The kernel as an MCP server. Only `door` may be imported at boot: the rest need the SDK."""
