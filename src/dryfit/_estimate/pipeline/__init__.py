"""Where a trace can be cut, what each piece costs, and the order in which stages work."""
