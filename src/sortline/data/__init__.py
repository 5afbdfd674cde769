"""Loading, validating and splitting labeled images. No module in this package imports torch."""
