"""`nbdist.together`: one pass over a loader, shared among ranks on a slow link."""
