"""From the nodes of a request to the minimal computation that gives their vectors."""
