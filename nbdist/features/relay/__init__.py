"""The notebook's help to the mesh: it relays between ranks, and passes on who moved or is gone."""
