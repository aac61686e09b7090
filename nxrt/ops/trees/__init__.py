"""Tree ensembles: from attributes (`ensembles`), over one kind of node (`nodes`), to `tables`."""
