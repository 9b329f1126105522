"""The client side of the gate. It imports nothing but msgspec."""
