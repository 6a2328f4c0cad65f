"""The bundle file, as docs/reference/bundle-format.md specifies it. Each player has a reader of its own."""
