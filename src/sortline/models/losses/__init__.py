"""Detection losses and label assignment."""
