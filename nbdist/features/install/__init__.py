"""`%dist_install`, and noticing libraries whose versions differ."""
