"""vLLM's own OpenAI app, fed by token streams from other actors."""
