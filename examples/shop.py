"""The tool that the kernel runs. hkos.toml names it."""


def refund(account: str, amount: int) -> str:
    """Refund an amount to an account."""
    return f"refunded {amount} to {account}"
