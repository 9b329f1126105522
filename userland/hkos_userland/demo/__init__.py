"""The shop, its policy and its support agent, which `hkos demo` copies out and runs."""
