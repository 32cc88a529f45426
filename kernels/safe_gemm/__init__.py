"""Matrix products that pad where it pays, and go around cuBLAS where it fails. `router.py` has the order."""
