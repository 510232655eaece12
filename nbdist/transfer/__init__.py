"""What both ends of a transfer need: values as bytes, and files that arrive whole or not at all."""
