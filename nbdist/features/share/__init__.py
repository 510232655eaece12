"""`%dist_share`: one folder, of which the laptop and each machine hold a copy.

A copy notes each change in its ledger, and `carrying.py` takes news from one copy to another: over
the link around a cell, and over the group at a barrier. `rule.py` decides what becomes of it.
"""
