"""Carrying out a collective that has been checked: inside its records, over Gloo, or by a ring."""
