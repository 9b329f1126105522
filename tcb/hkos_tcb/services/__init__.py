"""Each state machine, joined to the router and the clock. The rules are not here."""
