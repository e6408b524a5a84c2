"""Many files as one job that survives a kill: what there is to do, what is done, and who does the rest."""
