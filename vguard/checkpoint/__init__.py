"""A model's files: where they are, and what they say of its shape and size."""
