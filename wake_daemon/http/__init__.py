"""The HTTP server: the API, the event stream, metrics and the dashboard."""
