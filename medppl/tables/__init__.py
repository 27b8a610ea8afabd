"""Tables and labels as people have them, read into arrays."""
