"""Edits the configuration files of a project for `connect`. No module here names a harness."""
