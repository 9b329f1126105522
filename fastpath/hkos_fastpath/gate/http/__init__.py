"""The HTTP port: the three model APIs and MCP, for programs that know nothing of HKOS."""
