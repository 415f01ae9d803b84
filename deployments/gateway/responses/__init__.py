"""The Responses API's store. Each response stays on one Gateway, where the others find it."""
