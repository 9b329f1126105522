"""What the kernel's layers say to one another, and to agents."""
