"""Loading a source into a dataset: pairing label files with images, and resolving classes and coordinates."""
