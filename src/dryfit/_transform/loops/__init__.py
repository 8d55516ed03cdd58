"""The training loops that programs run around a pass: how each keeps, reduces and applies gradients."""
