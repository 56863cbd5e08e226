"""The dispatcher ops, and the choice between them and the reference."""
