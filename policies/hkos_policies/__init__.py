"""The configuration file: its schema, its loader, and the policy made from it."""
