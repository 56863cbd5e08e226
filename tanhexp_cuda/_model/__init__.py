"""Looking at a model: its activation sites, its channels, and an example run that leaves no effects."""
