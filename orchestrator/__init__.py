"""The command line, the recipe, the controller loop and everything that reads a run folder."""
