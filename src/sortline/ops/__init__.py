"""Array operations on boxes, crops and sequences."""
