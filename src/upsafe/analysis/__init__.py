"""From a study's judged responses to its tables of results."""
