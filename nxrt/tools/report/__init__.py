"""What the tools' reports say, and how a terminal or a notebook draws them."""
