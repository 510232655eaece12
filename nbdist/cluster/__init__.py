"""The notebook's side: who is in the cluster, and what they are running."""
