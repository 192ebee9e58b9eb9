"""The stored format and its migrations. Everything in it loads with `weights_only=True`. See docs/checkpoints.md."""
