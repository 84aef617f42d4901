"""From a request to its answers, or to the scores of its candidates."""
