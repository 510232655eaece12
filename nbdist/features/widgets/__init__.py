"""ipywidgets that are made on a rank."""
