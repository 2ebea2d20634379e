"""Starting, checking and watching a run of the workflow."""
