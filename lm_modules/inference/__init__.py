"""Generation, chat and scoring, for use from Python."""
