"""The HTTP port: probes, metrics, the JSON API and the status page."""
