"""One builder for each detector architecture."""
