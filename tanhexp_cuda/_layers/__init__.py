"""The layers that the package knows, and whether a norm and an activation can run as one op."""
