"""Which calls belong together, and when one cannot complete. No sockets, threads or clocks."""
