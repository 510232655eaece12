"""`nbdist.spread`: one transformers model, with its layers divided among the ranks."""
