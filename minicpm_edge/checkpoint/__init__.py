"""From a model's name or path to a complete local folder, and from there to checked configs and weights."""
