"""The text of continued pre-training, which is also where prompts find their references."""
