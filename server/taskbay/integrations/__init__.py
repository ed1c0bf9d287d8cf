"""One small module for each trainer, imported only by its users."""
