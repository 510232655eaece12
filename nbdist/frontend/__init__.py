"""The user's own kernel, as features see it: its shell, its screen and its cells' text."""
