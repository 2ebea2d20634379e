"""What each rule of the workflow does, a file a stage."""
