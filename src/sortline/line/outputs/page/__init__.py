"""The live page (a web dashboard) and the Prometheus metrics endpoint."""
