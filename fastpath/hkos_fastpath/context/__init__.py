"""What the fast path keeps close at hand for agents."""
