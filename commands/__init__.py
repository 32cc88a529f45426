"""One module per sub-command, with `add_arguments(parser)` and `run(args)`, which returns the status."""
