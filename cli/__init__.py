"""The `selfjig` command."""
