"""The `rank` command orders systems by speed, price and power."""
