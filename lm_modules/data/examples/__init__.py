"""Records into documents, prompts, chats and pairs, and those into tokens."""
