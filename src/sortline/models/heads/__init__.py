"""Detection heads: decoding and losses."""
