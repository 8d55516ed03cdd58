"""What each quantization method converts, and how it stores it. docs/quantization.md has the rules."""
