"""`lown serve`: OpenAI's chat API in front of one `Engine`. It needs the extra `lown[serve]`."""
