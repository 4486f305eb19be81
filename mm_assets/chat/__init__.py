"""The chat side of a model: from a conversation and its pictures' sizes to ids and labels."""
