"""Gets the files of each model ready for the engine."""
