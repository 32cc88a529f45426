"""From a workflow file in any form to a graph."""
