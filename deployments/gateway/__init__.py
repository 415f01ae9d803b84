"""The Gateway deployment: vLLM's OpenAI app over remote engines, with the admin routes."""
