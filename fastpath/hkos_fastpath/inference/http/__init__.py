"""The HTTP client for model servers. No other package knows which libraries it is made of."""
