"""Helpers and fixtures that tests share. An area's conftest.py imports the fixtures that it uses."""
