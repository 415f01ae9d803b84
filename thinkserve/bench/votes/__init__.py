"""`bench votes`: replaying the rule of a vote on recorded samples."""
