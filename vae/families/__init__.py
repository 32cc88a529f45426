"""One description for each family of VAEs."""
