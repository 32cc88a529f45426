"""The convolution with torch's arguments, and the mode that catches another network's calls."""
