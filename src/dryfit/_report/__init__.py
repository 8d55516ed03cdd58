"""Results as terminal tables, files and charts."""
