"""Labels, detections and errors in the FiftyOne App."""
