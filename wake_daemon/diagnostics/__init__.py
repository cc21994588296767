"""Read-only views for the operator: status, why, doctor and the dashboard's data."""
