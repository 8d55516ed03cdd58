"""A document, and its renderers for the terminal, files and charts."""
