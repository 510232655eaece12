"""Tab and Shift-Tab in the ranks' code."""
