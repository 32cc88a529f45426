"""What works on this machine, what does not, and the fix. It runs even where torch cannot be imported."""
