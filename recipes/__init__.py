"""Built-in recipes and their tasks, written against the public API as a user would."""
