"""Shut a process in before it touches an upload. docs/security.md says what that stops, and what it does not."""
