"""`breakpoint()` and `%debug` on a rank."""
