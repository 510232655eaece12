"""`%dist_upload` and `%dist_download`, and reloading what was uploaded."""
