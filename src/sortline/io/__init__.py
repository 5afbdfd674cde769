"""Reading and writing files, images, videos and CSV."""
