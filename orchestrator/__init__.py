"""From a recipe to a run: the schema, the checks, the controller, the loop and the training step."""
