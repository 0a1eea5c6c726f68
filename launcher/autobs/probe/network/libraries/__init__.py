"""Known clients. Each makes a library's writes seem to succeed, and lets its reads pass. `table` lists them."""
