"""The bundle file, as docs/bundle-format.md specifies it. The C and JavaScript players have readers of their own."""
