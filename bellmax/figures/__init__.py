"""The shared style of plots, and self-contained HTML pages."""
