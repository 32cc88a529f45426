"""The modes that send torch's own calls to the product router, and quantised products."""
